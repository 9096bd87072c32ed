"""Small problems for the solver's tests, and a search of every plan to check it against."""

import itertools
import math
import random

from planner.cost.layout import Layout
from planner.cost.memory import layout_excess
from planner.cost.objective import layout_value
from planner.solve.problem import Problem
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.profile import Profile

MB = 10**6


def even_profile(layers=8, batch_size=8, *, speeds=None, layer=None, sizes=(1,), **fields):
    """Like layers, each with 1 s forward and 2 s backward for a sample at speed 1."""
    common = {"parameter_bytes": MB, "saved_bytes_per_sample": MB, "output_bytes_per_sample": 0, **(layer or {})}
    return {
        "name": "even",
        "batch_size": batch_size,
        "layers": [{"name": f"block.{index}", **common} for index in range(layers)],
        "timings": [
            {
                "kind": kind,
                "microbatch_size": size,
                "forward_s": [size / speed] * layers,
                "backward_s": [2 * size / speed] * layers,
            }
            for kind, speed in (speeds or {"cpu": 1}).items()
            for size in sizes
        ],
        **fields,
    }


def even_cluster(devices=2, bandwidth="1MB/s", latency="0s", **device):
    return {
        "devices": [{"name": name, **device} for name in "abcdefgh"[:devices]],
        "default_link": {"bandwidth": bandwidth, "latency": latency},
    }


def random_case(seed, *, layers=5, devices=3, extras=False):
    """Uneven layers, tight memory and pairwise links; with `extras`, every optional field of a profile too."""
    rng = random.Random(seed)

    def some(chance):
        return extras and rng.random() < chance

    names, kinds = list("abcdefgh"[:devices]), ["x", "y", "z"][: rng.randint(1, 3)]
    profile = {"name": "random", "batch_size": rng.choice([4, 7, 12]), "layers": [], "timings": []}
    for index in range(layers):
        profile["layers"].append(
            {
                "name": f"layer.{index}",
                "parameter_bytes": rng.randint(2, 9) * MB,
                "saved_bytes_per_sample": rng.randint(1, 30) * MB,
                "output_bytes_per_sample": rng.randint(1, 20) * MB // 10,
                "frozen_bytes": MB * some(0.2),
                "input_bytes_per_sample": MB // 10 * some(0.3),
                "result_bytes_per_sample": MB // 10 * some(0.2),
                "replicable": not some(0.1),
            }
        )
    for kind in kinds:
        slowness = rng.uniform(1, 3)
        for size in (1, 2):
            forward = [rng.uniform(0.1, 1) * slowness * size**0.8 for _ in range(layers)]
            timing = {"forward_s": forward, "backward_s": [rng.uniform(1, 3) * seconds for seconds in forward]}
            if some(0.7):
                timing["optimizer_s"] = [rng.uniform(0, 1) for _ in range(layers)]
                timing["temporary_bytes"] = [rng.randint(0, 9) * MB for _ in range(layers)]
                timing["unfit"] = [rng.randrange(layers)] * some(0.2)
            profile["timings"].append({"kind": kind, "microbatch_size": size, **timing})
    memory = [rng.randint(90, 260) * MB for _ in range(2)]
    cluster = {
        "devices": [{"name": name, "kind": rng.choice(kinds), "memory": rng.choice(memory)} for name in names],
        "default_link": {"bandwidth": "8MB/s", "latency": "10ms"},
        "links": [
            {"between": pair, "bandwidth": f"{rng.choice([0.5, 2, 40])}MB/s", "latency": f"{rng.randint(0, 300)}ms"}
            for pair in itertools.combinations(names, 2)
            if rng.random() < (0.7 if seed % 3 else 0.1)
        ],
    }
    if extras:
        _add_extras(profile, cluster, rng)
    return profile, cluster


def _add_extras(profile, cluster, rng):
    devices, layers = cluster["devices"], len(profile["layers"])
    profile["mode"] = rng.choice(["loss", "loss", "loss", "outputs", "inference"])
    readers = [sorted(rng.sample(range(layers), rng.randint(2, 3))) for _ in range(rng.randint(0, 2))]
    profile["shared_weights"] = [{"name": f"w{at}", "bytes": MB // 2, "layers": r} for at, r in enumerate(readers)]
    if rng.random() < 0.5:
        for device in devices[:2]:
            device["host"] = "shared"
    if rng.random() < 0.5:
        pool = {"free_memory_bytes": rng.randint(150, 300) * MB, "memory_pool": "ram"}
        profile["devices"] = [{"name": device["name"], "kind": device["kind"], **pool} for device in devices[-2:]]
    profile["links"] = [
        {
            "source": source,
            "target": target,
            "bandwidth_bytes_per_s": None if source and rng.random() < 0.2 else rng.uniform(1, 20) * MB,
            "latency_s": rng.uniform(0, 0.1),
            "cpu_s_per_byte": rng.uniform(0, 2e-8),
            "cpu_s_per_message": rng.uniform(0, 0.01),
        }
        for source, target in itertools.permutations([None, *(device["name"] for device in devices)], 2)
        if target and rng.random() < 0.3
    ]


def fits(problem, layout):
    """Whether each layer can run where the layout puts it, within the memory of every device and pool."""
    return not (problem.obstacle(layout) or layout_excess(problem.setting, layout))


def make_problem(profile, cluster, **options):
    return Problem.of(Profile.load(profile), Cluster.load(cluster), Options.of(**options))


def brute_force(problem):
    """The least value of any layout. It knows nothing of classes, arcs or bounds."""
    layers, best_s = len(problem.profile.layers), math.inf
    for size, groups in itertools.product(problem.sizes, _chains(tuple(problem.devices), problem.largest)):
        teams = [problem.team(group, size) for group in groups]
        if not groups or None in teams:
            continue
        for inner in itertools.combinations(range(1, layers), len(teams) - 1):
            cuts = (0, *inner, layers)
            for flags in itertools.product(problem.recomputes, repeat=len(teams)):
                stages = tuple(map(problem.stage, teams, cuts, cuts[1:], flags))
                layout = Layout(stages, size, problem.schedule)
                if problem.allows(layout) and fits(problem, layout):
                    best_s = min(best_s, layout_value(problem.setting, layout, problem.options.objective))
                    if not any(flags):  # Recomputing on top of a layout that fits only slows it.
                        break
    return best_s


def _chains(devices, largest):
    yield ()
    for count in range(1, largest + 1):
        for group in itertools.combinations(devices, count):
            for rest in _chains(tuple(name for name in devices if name not in group), largest):
                yield (group, *rest)
