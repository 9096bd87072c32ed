"""Unedited fine-tunes under `planner launch`, on cards that a ballast leaves with little room."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.gpu.bench import Skip, check
from tests.support.fine_tunes import FINE_TUNES

DEADLINE_S = 180
SCRIPTS_SHARE_BYTES = 64 * 2**20
"""What the script's process may hold on its card, beside one weight."""
LAUNCH = """
import atexit, pathlib, sys, torch
from planner.cli.main import main

peak = pathlib.Path("peak").resolve()
atexit.register(lambda: peak.write_text(str(torch.cuda.max_memory_allocated(0))))
main(["launch", *sys.argv[1:]])
"""


@contextlib.contextmanager
def ballast(free_mib, env):
    command = [sys.executable, "-m", "benchmarks.gpu.ballast", *map(str, free_mib)]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline(), "the ballast could not fill the card; the log says why"
        yield


def python(what, *arguments, **where):
    done = subprocess.run(
        [sys.executable, *arguments], stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **where
    )
    sys.stderr.write(done.stderr)
    errors = [line for line in done.stderr.splitlines() if "Error" in line.partition(":")[0]]
    assert not done.returncode, f"{what} ended with status {done.returncode}. {''.join(errors[-1:])}"
    assert "No work was lost" not in done.stderr, f"{what} met a fault that nobody caused; the log has it"


def run(bench, fine_tune):
    bench.needs_memory_of_its_own()
    if fine_tune.recipe.get("four_bits") and not (bench.has_bf16 and importlib.util.find_spec("bitsandbytes")):
        raise Skip("It needs bitsandbytes, and a card with bf16.")
    bench.release_memory()
    cards = bench.cards[: len(fine_tune.free_mib)]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(cards)}
    devices = [{"name": f"gpu{index}", "device": f"cuda:{index}"} for index in range(len(cards))]
    devices += [{"name": "cpu", "device": "cpu", "memory": f"{mib}MiB"} for mib in fine_tune.free_mib[len(cards) :]]
    with tempfile.TemporaryDirectory(dir=bench.scratch) as scratch:
        folder = Path(scratch)
        (folder / "cluster.json").write_text(json.dumps({"devices": devices}))
        python("the plain run", *fine_tune.arguments("plain"), cwd=folder)
        with ballast(fine_tune.free_mib[: len(cards)], env):
            arguments = "--record", "record", *fine_tune.arguments("launched")
            python("planner launch", "-c", LAUNCH, *arguments, cwd=folder, env=env)
        stages = json.loads((folder / "record" / "plan.json").read_text())["stages"]
        peak_bytes = int((folder / "peak").read_text())
        bench.report({"stages": ", ".join("+".join(stage["devices"]) for stage in stages)})
        bench.report({"the script's peak, MiB": peak_bytes / 2**20})
        bench.report({"largest error of a loss": fine_tune.compare(folder / "launched", folder / "plain")})
        weight_bytes = max(weight.nbytes for weight in load_file(folder / "base" / "model.safetensors").values())
    assert peak_bytes < weight_bytes + SCRIPTS_SHARE_BYTES, "the script kept more than a weight on the card"


for name, fine_tune in FINE_TUNES.items():
    check(DEADLINE_S, f"fine_tune_{name}")(lambda bench, fine_tune=fine_tune: run(bench, fine_tune))
