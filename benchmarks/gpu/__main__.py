"""Checks planner on a GPU, with no network. `checks/__init__.py` describes each check.

    python -m benchmarks.gpu -o DIR [--device cpu] [--second cuda:1] [--only PATTERN...]

The exit status is 1 if a check failed.
"""

import argparse
import contextlib
import os
import re
import signal
import sys
import tempfile
import time
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.gpu.results import Results
from benchmarks.gpu.supervisor import Driver, DriverLost
from tests.support import emulated_gpu

LIMIT_S = 1200
START_S = 150
REHEARSAL_PATIENCE = 4
"""A rehearsal's deadlines are this many times as long."""
REHEARSAL_CARDS = "8.6:6144,6.1:6144"


def run_checks(options, cards, scratch, results):
    """Run each check, in new processes if the one before it raised, crashed or hung."""
    patience = REHEARSAL_PATIENCE if results.rehearsal else 1
    ends_s = time.monotonic() + (options.limit or LIMIT_S * patience)

    def allowed_s(deadline_s):
        return min(deadline_s * patience, ends_s - time.monotonic())

    deadlines_s = None
    while (deadlines_s is None or results.pending) and allowed_s(START_S) > 0:
        with Driver(cards, scratch) as driver:
            greeting = driver.start(allowed_s(START_S))
            if deadlines_s is None:
                deadlines_s = greeting["deadlines_s"]
                results.begin(greeting["machine"], chosen(options.only, deadlines_s))
            while driver.usable and results.pending and allowed_s(START_S) > 0:
                name = results.pending[0]
                results.add(name, driver.run(name, allowed_s(deadlines_s[name])))


def chosen(only, known):
    if unknown := [pattern for pattern in only if not any(fnmatchcase(name, pattern) for name in known)]:
        sys.exit(f"There is no check {unknown[0]}. Choose among: {', '.join(known)}.")
    return [name for name in known if any(fnmatchcase(name, pattern) for pattern in only)]


def card_of(device):
    """A device as `CUDA_VISIBLE_DEVICES` names it, or "" if that hides it."""
    visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), int(device.partition(":")[2] or 0)
    return str(index) if visible is None else "".join(visible.split(",")[index : index + 1])


def device_name(text):
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device. Write cpu or cuda:N.")
    return text


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder for the results")
    parser.add_argument(
        "--device", type=device_name, default="cuda:0", help="cuda:N, or cpu to rehearse on emulated cards"
    )
    parser.add_argument("--second", type=device_name, help="the fine-tunes' second device: another card, or cpu")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="run only these, as in 'parity_*'")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help=f"for all checks; {LIMIT_S} on a GPU")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        device, second = options.device, options.second or "cpu"
        if device == "cpu":
            try:
                os.environ.update(stack.enter_context(emulated_gpu.machine(REHEARSAL_CARDS)))
            except RuntimeError as error:
                parser.error(str(error))
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            device, second = "cuda:0", options.second or "cuda:1"
        cards = [card_of(each) for each in (device, second) if each != "cpu"]
        if cards[1:] in ([""], cards[:1]):
            parser.error(f"--second {second} is no other visible card. Name one, or leave the option out.")
        scratch = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="planner-gpu-", ignore_cleanup_errors=True))
        )
        results = Results(options.output, scratch, rehearsal="EMULATED_GPUS" in os.environ)
        try:
            run_checks(options, cards, scratch, results)
        except DriverLost as error:
            results.problem = f"The process that runs the checks did not start. {error}"
        except KeyboardInterrupt:
            results.problem = "The run was interrupted."
        finally:
            results.write()
    print(f"\n{results.summary()} See {options.output / 'results.md'}.")
    return 0 if results.passed else 1


if __name__ == "__main__":
    sys.exit(main())
