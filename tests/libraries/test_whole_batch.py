"""Scripts whose results depend on the whole batch pass `planner launch --verify 3`, with no other flag."""

import importlib.util
import sys
from pathlib import Path

import pytest

from tests.support import warm

needs_timm = pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="it needs the extra `vision`")


@pytest.mark.parametrize("name", [pytest.param("resnet_average", marks=needs_timm), "dcgan", "mixtral"])
def test_verify_passes(name, tmp_path):
    script = Path(__file__).parent / "jobs" / f"{name}.py"
    command = [sys.executable, "-m", "planner", "launch", "--verify", "3", str(script)]
    ran = warm.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert ran.returncode == 0 and "Verified" in ran.stdout, ran.stdout + ran.stderr
