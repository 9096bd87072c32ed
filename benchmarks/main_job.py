"""The job that planner is designed for, on emulated cards: `planner up`, then `planner launch` of `examples/qlora`.

python -m benchmarks.main_job [--folder DIR]

It needs root, OpenSSH and the library extras, and downloads SmolLM2-135M-Instruct. The script trains on rows of mixed
lengths, evaluates, saves and generates; a second launch resumes from the save. Both are compared with a plain run.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import huggingface_hub

import planner
from planner.report import wording
from planner.spec.units import format_bytes
from tests.support import emulated_gpu
from tests.support.sshd import Logins
from tests.support.testbed import Host, Testbed
from tests.support.workers import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAVED_STEP, STEPS = 2, 3
SCRIPT = [ROOT / "examples/qlora/train.py", "--float32", "--rank", 128, "--batch-size", 2]
SCRIPT += ["--steps", STEPS, "--save-steps", SAVED_STEP]
"""planner leaves 256 MiB of each card to CUDA. Adapters of this rank make the job large beside that."""
CARDS_MIB = {"home": ("8.6", 800), "desk": ("6.1", 760)}
LARGE_CARD = "8.6:8192"
TOLERANCE, PATIENCE_S = 1e-3, 3000
SETTINGS = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
"""The bed has no way out, and its hosts share this machine's cores."""


def outcome(folder, said):
    """What a run has logged, by name and step, and its answer."""
    history = json.loads((folder / f"adapter/checkpoint-{STEPS}/trainer_state.json").read_text())["log_history"]
    names = "loss", "grad_norm", "eval_loss"
    figures = {(name, entry["step"]): entry[name] for entry in history for name in names if name in entry}
    return figures, said.rpartition("Answer: ")[2].strip()


def plainly(folder):
    """The outcome on one large card, and the most memory that it took."""
    folder.mkdir(parents=True)
    with emulated_gpu.machine(LARGE_CARD) as card:
        options = {"cwd": folder, "env": os.environ | card | SETTINGS, "timeout": PATIENCE_S, "text": True}
        said = subprocess.check_output([sys.executable, *map(str, SCRIPT)], **options)
        return outcome(folder, said), max(peak for [peak] in emulated_gpu.peaks(card).values())


def logins_with_a_card(bed, card):
    """An sshd on desk, whose `python3` and `nvidia-smi` see the card."""
    (packages := bed.folder / "emulator-packages").symlink_to(emulated_gpu.HERE / "startup")  # Like site-packages.
    logins = Logins(bed, ["desk"], variables=card | {"PYTHONPATH": packages})
    smi = logins.folder / "server/nvidia-smi"
    smi.write_text(f"#!/bin/sh\necho 'Emulated, {CARDS_MIB['desk'][0]}, 580.0'\n")
    smi.chmod(0o755)
    return logins


def launched(folder):
    """The outcomes of the whole run and of the resumed one, the last plan, and each host's peaks by process."""
    with Testbed([Host(name) for name in CARDS_MIB]) as bed, contextlib.ExitStack() as stack:
        cards = {
            host: stack.enter_context(emulated_gpu.machine(f"{capability}:{mebibytes}"))
            for host, (capability, mebibytes) in CARDS_MIB.items()
        }
        env = cards["home"] | logins_with_a_card(bed, cards["desk"]).environment | SETTINGS
        env |= {"USE_HUB_KERNELS": "1", "PLANNER_CACHE_DIR": str(bed.folder / "cache")}

        def run(*words):
            began_s, command = time.monotonic(), ["planner", *words]
            process = bed.popen("home", command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True)
            said = process.communicate(timeout=PATIENCE_S)[0]
            print(f"{said}`planner {words[0]}` took {time.monotonic() - began_s:.0f} s.", file=sys.stderr)
            if process.returncode:
                sys.exit(f"`planner {words[0]}` exited with {process.returncode}.")
            return said

        folder.mkdir(parents=True)
        run("up", "desk.lan")
        whole = outcome(folder, run("launch", "--record", "record", *SCRIPT))
        shutil.rmtree(folder / f"adapter/checkpoint-{STEPS}")
        resumed = outcome(folder, run("launch", *SCRIPT))
        run("down")
        peaks = {host: [peak for [peak] in emulated_gpu.peaks(card).values()] for host, card in cards.items()}
    return whole, resumed, planner.Plan.load(folder / "record/plan.json"), peaks


def fits_alone(plan, device):
    others = [each.name for each in plan.cluster.devices if each.name != device]
    try:
        planner.solve(plan.profile.model_copy(update={"offloaded": {}}), plan.cluster, exclude=others, offload=False)
    except planner.InfeasibleError:
        return False
    return True


def worst_error(figures, plain):
    assert figures.keys() == plain.keys() and {("loss", STEPS), ("eval_loss", SAVED_STEP)} <= plain.keys()
    return max(abs(figures[key] / plain[key] - 1) for key in plain)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="a new folder in which to keep the runs")
    kept = parser.parse_args().folder
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with contextlib.nullcontext(kept.absolute()) if kept else tempfile.TemporaryDirectory() as folder:
        (figures, answer), plain_bytes = plainly(Path(folder, "plain"))
        print(f"The plain run took {format_bytes(plain_bytes)}.", file=sys.stderr)
        whole, resumed, plan, peaks = launched(Path(folder, "launched"))
    sizes = " and ".join(f"{mebibytes} MiB" for _, mebibytes in CARDS_MIB.values())
    stages = ", ".join(f"{stage.layers[1] - stage.layers[0]} layers on {stage.devices[0]}" for stage in plan.stages)
    errors = [worst_error(run[0], figures) for run in (whole, resumed)]
    checks = {
        f"The plain run takes {format_bytes(plain_bytes)}, and the cards have {sizes}": all(
            plain_bytes > mebibytes * 2**20 for _, mebibytes in CARDS_MIB.values()
        ),
        "Neither card has a plan of its own without offloading": not any(
            fits_alone(plan, device.name) for device in plan.cluster.devices
        ),
        f"Both work: {stages}. {' '.join(wording.rewrites(plan))}": len(set(plan.devices)) == len(CARDS_MIB),
        f"Losses and gradient norms are within {errors[0]:.0e} of the plain run's": errors[0] < TOLERANCE,
        f"After resuming, within {errors[1]:.0e}": errors[1] < TOLERANCE,
        f"Both generate what the plain run does: {answer}": whole[1] == resumed[1] == answer,
    }
    for text, passed in checks.items():
        print(f"{'ok    ' if passed else 'FAILED'} {text}")
    for host, own in peaks.items():
        print(f"       The peaks of the processes on {host}: {', '.join(map(format_bytes, sorted(filter(None, own))))}")
    return not all(checks.values())


if __name__ == "__main__":
    sys.exit(main())
