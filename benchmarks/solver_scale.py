"""The solver on seeded synthetic clusters of growing size. Each case runs in a process of its own.

Usage: python benchmarks/solver_scale.py [--seeds N] [--only TEXT]
"""

import argparse
import itertools
import multiprocessing
import random
import resource
import sys
import time
from typing import NamedTuple

from planner.solve.search import solve


class Case(NamedTuple):
    name: str
    devices: int
    kinds: int
    layers: int
    site: int
    """Devices that have fast links among them."""
    batch_size: int
    options: dict
    hosts: bool = False
    """Whether a site is one host, with one network interface."""
    memory: tuple = ("8GiB", "12GiB", "16GiB", "24GiB")


ONE_EACH = {"max_replicas": 1, "microbatch_size": 1}
CASES = [
    Case("8 unlike, one device a stage", 8, 8, 100, 4, 64, {**ONE_EACH, "time_limit": 10}),
    Case("16 unlike, one device a stage", 16, 16, 200, 4, 128, {**ONE_EACH, "time_limit": 30}),
    Case("64 in 4 kinds, one device a stage", 64, 4, 200, 8, 256, {**ONE_EACH, "time_limit": 30}),
    Case("64 in 4 kinds, the same with 80 GiB", 64, 4, 200, 8, 256, {**ONE_EACH, "time_limit": 30}, memory=("80GiB",)),
    Case("4 unlike, all choices open", 4, 4, 200, 2, 32, {}),
    Case("8 unlike, all choices open", 8, 8, 100, 4, 64, {"time_limit": 30}),
    Case("768 in 3 kinds, all choices open", 768, 3, 100, 4, 2048, {"time_limit": 60}, hosts=True),
]


def make_profile(case, rng):
    """Layers vary tenfold in time and in what crosses a cut; kinds fourfold in speed, and by 20% in each layer."""
    work = [rng.uniform(0.2, 2) * 4e-3 for _ in range(case.layers)]
    layers = [
        {
            "name": f"layer.{index}",
            "parameter_bytes": int(seconds * rng.uniform(2e9, 6e9)),
            "saved_bytes_per_sample": int(seconds * rng.uniform(1e10, 2e10)),
            "output_bytes_per_sample": int(rng.uniform(0.4, 4) * 2**20),
        }
        for index, seconds in enumerate(work)
    ]
    timings = []
    for kind in range(case.kinds):
        slowness = 4 ** rng.random()
        own = [seconds * slowness * rng.uniform(0.8, 1.2) for seconds in work]
        for size in (1, 2, 4):
            forward = [seconds * (0.15 + 0.85 * size) for seconds in own]
            timing = {"forward_s": forward, "backward_s": [2 * seconds for seconds in forward]}
            timings.append({"kind": f"kind{kind}", "microbatch_size": size, **timing})
    return {"name": case.name, "batch_size": case.batch_size, "layers": layers, "timings": timings}


def make_cluster(case, rng):
    """Two tiers of links: 10 Gbit/s within a site and 1 Gbit/s between sites."""
    memory = [rng.choice(case.memory) for _ in range(case.kinds)]
    devices = []
    for index in range(case.devices):
        kind = index * case.kinds // case.devices
        host = {"host": f"host{index // case.site}"} if case.hosts else {}
        devices.append({"name": f"d{index}", "kind": f"kind{kind}", "memory": memory[kind], **host})
    links = [
        {"between": [f"d{one}", f"d{other}"], "bandwidth": "10Gbit/s", "latency": "0.05ms"}
        for first in range(0, case.devices, case.site)
        for one, other in itertools.combinations(range(first, first + case.site), 2)
    ]
    return {"devices": devices, "default_link": {"bandwidth": "1Gbit/s", "latency": "0.5ms"}, "links": links}


def measure(case, seed):
    # The time limit counts processor seconds too, so that other programs on the machine do not cut the search short.
    time.monotonic = time.process_time
    rng = random.Random(seed)
    profile, cluster = make_profile(case, rng), make_cluster(case, rng)
    began = time.process_time()
    plan = solve(profile, cluster, **case.options)
    seconds, result = time.process_time() - began, plan.solver
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cells = (
        case.name,
        case.layers,
        seed,
        f"{len(plan.devices)} in {len(plan.stages)}",
        result.status,
        f"{result.gap:.2%}",
        f"{plan.predicted.step_s:.2f}",
        f"{seconds:.1f}",
        f"{peak_bytes / 2**20:.0f}",
    )
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    arguments = parser.parse_args()
    print("| Cluster | Layers | Seed | Devices in stages | Status | Gap | ", end="")
    print("Step, s | Processor seconds | Peak MiB |\n" + "|---" * 9 + "|")
    for chosen, number in itertools.product(CASES, range(arguments.seeds)):
        if arguments.only in chosen.name:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(measure, (chosen, number)), flush=True)
