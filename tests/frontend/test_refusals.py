"""A refusal that ends a script is a few lines."""

import subprocess
import sys

import pytest

from tests.support import warm

SCRIPT = """
import torch, planner
from planner.frontend import last_resort

last_resort.free_bytes = lambda _: 10
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
{start}
    try:
        {{}}["of a library"]
    except KeyError:
        torch.func.functional_call(model, {{}}, torch.ones(2, 4))
"""


@pytest.mark.parametrize("start", ["with planner.parallelize(model):", "if pipe := planner.parallelize(model):"])
def test_only_the_scripts_lines_come_before_the_message(start, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT.format(start=start))
    ran = warm.run([sys.executable, str(script)], stderr=subprocess.PIPE, text=True, timeout=60)
    files = [line for line in ran.stderr.splitlines() if line.startswith("  File ")]
    assert ran.returncode == 1 and "this machine has 10 B free" in ran.stderr.splitlines()[-1]
    assert "train.py" in files[-1] and len(ran.stderr.splitlines()) < 16, ran.stderr
    assert not any("/torch/" in line or "/planner/frontend/" in line for line in files)
