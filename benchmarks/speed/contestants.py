"""Runs on a host of the bed. Each line of stdin names a contestant; it takes one step, and the seconds go to stdout.

python -m benchmarks.speed.contestants WORKLOAD RANK SIZE FIRST_HOST CLUSTER [compile]
"""

import datetime
import functools
import json
import sys
import time

import torch
import torch.distributed as dist

from benchmarks.speed import loops, rivals, workloads
from planner.protocol.machine import keep_freed_memory

TOGETHER = ("ddp", "fsdp", "pipeline")
"""The contestants that run on every host."""


def main(workload, rank, size, first_host, cluster, compiles=False):
    torch.set_num_threads(1)
    keep_freed_memory()  # As planner's workers do, or the others would also race against page faults.
    patience = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"tcp://{first_host}:29500", patience, int(size), int(rank))
    makers = {each.__name__: each for each in (rivals.alone, rivals.unit_by_unit, rivals.ddp, rivals.fsdp)}
    makers["pipeline"] = rivals.pipeline
    makers["planner"] = functools.partial(loops.planned, cluster=cluster)
    prepared = {}
    print(json.dumps({}), flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        if name == "forget":
            prepared.pop(json.dumps(arguments), workloads.Contestant(None)).close()
            print(json.dumps({}), flush=True)
            continue
        if (key := line.strip()) not in prepared:
            units, *batch = workloads.build(workload)
            if compiles and name != "planner":
                rivals.compile_units(units)
            prepared[key] = makers[name](units, *batch, *arguments)
        if name in TOGETHER:
            dist.barrier()
        start_s = time.perf_counter()
        prepared[key].step()
        print(json.dumps({"step_s": time.perf_counter() - start_s, **prepared[key].facts()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
