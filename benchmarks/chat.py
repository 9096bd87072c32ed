"""Runs examples/chat plainly, and launched on two emulated cards that are each too small for its model.

python -m benchmarks.chat

It asks a short question, and then one of 700 tokens. The exit status is 1 if the answers differ.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import emulated_gpu

SCRIPT = Path(__file__).resolve().parents[1] / "examples/chat/chat.py"
CARDS = "8.6:500,8.9:500"
"""The weights take 513 MiB."""
QUESTIONS = "What is the capital of France?\n" + "The cat sat on the mat. " * 100 + "Where did the cat sit?\n"
"""The repeated sentence has 7 tokens."""


def answers(command, folder, variables):
    began_s = time.perf_counter()
    options = {"input": QUESTIONS, "stdout": subprocess.PIPE, "text": True, "timeout": 1800, "check": True}
    done = subprocess.run([sys.executable, *command, SCRIPT], cwd=folder, env=os.environ | variables, **options)
    return done.stdout, time.perf_counter() - began_s


def main():
    with tempfile.TemporaryDirectory() as folder, emulated_gpu.machine(CARDS) as cards:
        plain, plain_s = answers([], folder, {})
        launched, launched_s = answers(["-m", "planner", "launch", "--record", "run"], folder, cards)
        stages = json.loads(Path(folder, "run/plan.json").read_text())["stages"]
    devices = sorted({name for stage in stages for name in stage["devices"]})
    print(launched if launched == plain else f"Plainly:\n{plain}\nLaunched:\n{launched}")
    print("| Plain, s | Launched, s | Devices | Same text |\n|---|---|---|---|")
    print(f"| {plain_s:.0f} | {launched_s:.0f} | {', '.join(devices)} | {launched == plain} |")
    return launched != plain


if __name__ == "__main__":
    sys.exit(main())
