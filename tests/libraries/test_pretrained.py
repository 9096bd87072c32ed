"""The example that downloads its model."""

import os
import subprocess
import sys

import pytest

from tests.test_examples import run


def test_the_pretrained_model_fine_tunes(monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    fetch = "import huggingface_hub; huggingface_hub.hf_hub_download('distilbert/distilgpt2', 'config.json')"
    if subprocess.run([sys.executable, "-c", fetch], timeout=120, check=bool(os.environ.get("CI"))).returncode:
        pytest.skip("distilgpt2 cannot be downloaded")
    result = run("finetune", 2)
    assert len(result["plan"]["stages"]) > 1
    assert max(result["losses"]) < 7  # Untrained weights would give 10.8.
