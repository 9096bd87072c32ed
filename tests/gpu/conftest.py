"""Tests that start processes on emulated cards of chosen sizes."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch

from tests.support import emulated_gpu

OFFLINE = {"HF_HUB_OFFLINE": "1"}
"""Or importing bitsandbytes asks the hub for a kernel."""


@pytest.fixture
def machine():
    """`machine(cards)` is the whole environment for processes on a new machine, which lasts until the test ends."""
    if torch.version.cuda or torch.version.hip:
        pytest.skip("Emulated cards need torch's CPU build.")
    with contextlib.ExitStack() as machines:
        yield lambda cards: os.environ | OFFLINE | machines.enter_context(emulated_gpu.machine(cards))


@pytest.fixture
def python_on(machine, tmp_path):
    """`python_on(cards, *arguments)` runs Python in `tmp_path`, which must succeed, and returns what it printed.

    `cards` may also be an environment from `machine`.
    """

    def run(cards, *arguments, timeout_s=280):
        env, command = machine(cards) if isinstance(cards, str) else cards, [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=timeout_s)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
        return done.stdout

    return run
