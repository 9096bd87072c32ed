"""The process that runs the checks. It talks to the supervisor in lines of JSON, and all else goes to the log."""

import faulthandler
import json
import logging
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path

import planner


def run(function, bench):
    """The status of one check, its reason, and whether these processes can be trusted with another."""
    from benchmarks.gpu.bench import Skip

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", planner.PlannerWarning)
            warnings.showwarning = bench.note_warning
            function(bench)
        assert not (recoveries := bench.take_recoveries()), f"a fault that nobody caused: {recoveries[0]}"
        bench.release_memory()  # It also raises what a kernel has left in the CUDA context.
    except Skip as reason:
        return {"status": "skipped", "reason": str(reason), "usable": True}
    except Exception as error:
        traceback.print_exc()
        return {"status": "failed", "reason": f"{type(error).__name__}: {error}"[:4000], "usable": False}
    if bench.missed:
        return {"status": "failed", "reason": f"Missed: {'; '.join(bench.missed)}.", "usable": True}
    return {"status": "passed", "reason": "", "usable": True}


def main(scratch):
    supervisor = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("planner").setLevel(logging.INFO)

    def tell(**message):
        print(f"\n{json.dumps(message)}", file=supervisor, flush=True)

    try:
        # These take seconds and may fail, so they wait until the supervisor can be told.
        from benchmarks.gpu import checks  # noqa: F401
        from benchmarks.gpu.bench import CHECKS, Bench, describe_machine

        machine = describe_machine()
    except Exception as error:
        traceback.print_exc()
        tell(error=str(error))
        return
    tell(machine=machine, deadlines_s={name: deadline_s for name, (_, deadline_s) in CHECKS.items()})
    setting = json.loads(input())
    for line in sys.stdin:
        function, _ = CHECKS[json.loads(line)["check"]]
        tell(**run(function, Bench(Path(scratch), tell, **setting)))


if __name__ == "__main__":
    main(*sys.argv[1:])
