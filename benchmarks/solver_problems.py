"""Seeded problems for the solver's benchmarks, and the public ones. A problem is a profile, a cluster and options."""

import itertools
import json
import random

from benchmarks.solver_scale import Case, make_profile

MB = 10**6
PUBLIC = [
    ("opt-350m", "geforce-lan", 4),
    ("gpt-neo-2.7b", "wan-10", 8),
    ("vit-base", "boards-8", 8),
    ("vit-large", "boards-8", 8),
    *((name, "accelerators-6", 7) for name in ("bert24", "gnmt", "resnet50", "inceptionv3")),
]
"""Each profile, its cluster, and how many of that cluster's first devices are used."""
LOOPS = [{}, {}, {}, {"reads_loss": True}, {"mode": "outputs"}]


def public(data):
    for name, machines, devices in PUBLIC:
        cluster = json.loads((data / "clusters" / f"{machines}.json").read_text())
        options = {"exclude": [device["name"] for device in cluster["devices"][devices:]]}
        yield name, (json.loads((data / "profiles" / f"{name}.json").read_text()), cluster, options)


def generated(seed):
    """2 to 8 devices and 12 to 100 layers, as uneven as those of `solver_scale`, with memory from short to ample."""
    rng = random.Random(seed)
    devices, layers, loop = 2 + seed % 7, (12, 24, 50, 100)[seed % 4], rng.choice(LOOPS)
    case = Case("generated", devices, rng.randint(2, devices), layers, 0, devices * rng.choice([4, 8]), {})
    profile = make_profile(case, rng) | loop
    if loop:
        profile |= {"batch_size": 4, "calls_per_step": case.batch_size // 4}
    if rng.random() < 0.5:
        for timing in profile["timings"]:
            timing["weight_s"] = [0.9 * seconds for seconds in timing["forward_s"]]
    first, last = profile["layers"][0], profile["layers"][-1]
    if rng.random() < 0.3:
        tied = min(first["parameter_bytes"], last["parameter_bytes"])
        profile["shared_weights"] = [{"name": "tied", "bytes": tied, "layers": [0, layers - 1]}]
    weights, saved = (
        sum(each[key] for each in profile["layers"]) for key in ("parameter_bytes", "saved_bytes_per_sample")
    )
    memory = (4 * weights / devices + saved) * rng.choice([1, 2, 6]) + 200 * MB
    names, site = [f"d{at}" for at in range(devices)], rng.choice([1, 2, 4, 8])
    cluster = {
        "devices": [
            {"name": name, "kind": f"kind{at % case.kinds}", "memory": int(memory * rng.uniform(0.7, 1.4))}
            for at, name in enumerate(names)
        ],
        "default_link": {"bandwidth": "1Gbit/s", "latency": "0.5ms"},
        "links": [
            {"between": [names[one], names[other]], "bandwidth": "10Gbit/s", "latency": "0.05ms"}
            for one, other in itertools.combinations(range(devices), 2)
            if one // site == other // site
        ],
    }
    return profile, cluster, {}
