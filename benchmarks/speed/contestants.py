"""Runs on a host of the bed. Each line of stdin names a contestant; it takes one step, and the seconds go to stdout.

python -m benchmarks.speed.contestants WORKLOAD RANK SIZE FIRST_HOST CLUSTER
"""

import datetime
import functools
import json
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import planner
from benchmarks.speed import workloads
from planner.protocol.machine import keep_freed_memory


def stepper(parameters, forward_and_backward):
    optimizer = torch.optim.AdamW(parameters, lr=1e-4)

    def step():
        optimizer.zero_grad()
        forward_and_backward()
        optimizer.step()

    return step, optimizer


def alone(workload, microbatches):
    units, x, target = workloads.build(workload)
    model = workloads.WithLoss(units)

    def run():
        for part in zip(x.chunk(microbatches), target.chunk(microbatches), strict=True):
            (model(*part) / microbatches).backward()

    return stepper(model.parameters(), run)[0], dict


def ddp(workload):
    units, *batch = workloads.build(workload)
    model = nn.parallel.DistributedDataParallel(workloads.WithLoss(units))
    own = [tensor.chunk(dist.get_world_size())[dist.get_rank()] for tensor in batch]
    return stepper(model.parameters(), lambda: model(*own).backward())[0], dict


def pipelining(workload, bounds, microbatches):
    units, x, target = workloads.build(workload)
    rank, size = dist.get_rank(), dist.get_world_size()
    parts = [nn.Sequential(*units[bounds[index] : bounds[index + 1]]) for index in range(size)]
    shared = [p for p in parts[0].parameters() if any(p is other for other in parts[-1].parameters())]
    schedule = Schedule1F1B(PipelineStage(parts[rank], rank, size, x.device), microbatches, loss_fn=workloads.criterion)

    def run():
        schedule.step(*[x] * (rank == 0), **{"target": target} if rank == size - 1 else {}, return_outputs=False)
        if shared:  # It does not sum the gradients of a shared weight by itself.
            dist.all_reduce_coalesced([parameter.grad for parameter in shared])

    return stepper(parts[rank].parameters(), run)[0], dict


def planned(workload, cluster):
    units, *batch = workloads.build(workload)
    model = workloads.WithLoss(units)
    step, optimizer = stepper(model.parameters(), lambda: model(*batch).backward())
    pipe, ended_s = planner.parallelize(model, optimizer, cluster), time.monotonic()

    def step_as_if_alone():
        # Snapshots are paced by the time that has passed, and the others' turns are none of this job's.
        nonlocal ended_s
        journal, waited_s = pipe._job.driver.journal, time.monotonic() - ended_s
        journal._began_s += waited_s
        journal._snapshot_at_s += waited_s
        step()
        ended_s = time.monotonic()

    def facts():
        return {"plan": pipe.plan.model_dump(mode="json"), "timeline": pipe.timeline().model_dump(mode="json")}

    return step_as_if_alone, facts


def main(workload, rank, size, first_host, cluster):
    torch.set_num_threads(1)
    keep_freed_memory()  # As planner's workers do, or the others would also race against page faults.
    patience = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"tcp://{first_host}:29500", patience, int(size), int(rank))
    makers = {
        "alone": alone,
        "ddp": ddp,
        "pipelining": pipelining,
        "planner": functools.partial(planned, cluster=cluster),
    }

    @functools.cache
    def prepared(line):
        name, *arguments = json.loads(line)
        return makers[name](workload, *arguments)

    print(json.dumps({}), flush=True)
    for line in sys.stdin:
        step, facts = prepared(line)
        if json.loads(line)[0] in ("ddp", "pipelining"):
            dist.barrier()
        start_s = time.perf_counter()
        step()
        print(json.dumps({"step_s": time.perf_counter() - start_s, **facts()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
