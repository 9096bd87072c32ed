"""Where the tests' models, batches and workers are. `make test-gpu` sets PLANNER_TEST_DEVICE=cuda:0."""

import os

import pytest
import torch

DEVICE = torch.device(os.environ.get("PLANNER_TEST_DEVICE", "cpu"))
ON_A_CARD = DEVICE.type == "cuda"
EMULATED = "EMULATED_GPUS" in os.environ

needs_a_card = pytest.mark.skipif(not ON_A_CARD, reason="`make test-gpu` runs it")


def of_worker(index):
    """The options that give a listening worker its device. Workers take the cards in turns."""
    return "--device", f"cuda:{index % torch.cuda.device_count()}" if ON_A_CARD else "cpu"
