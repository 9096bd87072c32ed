"""Small problems with every feature that the simulator knows, random plans for them, and a search of all plans."""

import itertools
import math
import random
from dataclasses import replace

from planner.cost.layout import Layout
from planner.cost.memory import with_recomputed, with_windows
from planner.cost.ranges import microbatch_sizes, split_batch
from planner.cost.step import SimulatedStep
from planner.errors import ConfigError
from tests.solve.cases import MB, fits, random_case

OPTIONS = [{}] * 8 + [
    {"schedule": "gpipe"},
    {"stages_per_device": 1},
    {"max_replicas": 1},
    {"stages": 3},
    {"use_all_devices": True},
    {"pin": {1: "b"}},
    {"recompute": True},
    {"compress": "bf16"},
]


def small_problem(seed, layers=None, devices=None, batches=(2, 3, 4, 6)):
    """A profile, a cluster and options: by default 2 or 3 devices, 3 to 5 layers and up to 6 micro-batches."""
    rng = random.Random(f"small {seed}")
    devices = devices or rng.randint(2, 3)
    layers = layers or rng.randint(3, 7 - devices)
    profile, cluster = random_case(seed, layers=layers, devices=devices, extras=rng.random() < 0.6)
    profile["batch_size"] = rng.choice(batches)
    if rng.random() < 0.3:
        profile |= {"batch_size": -(-profile["batch_size"] // 2), "calls_per_step": 2}
        profile |= {"reads_loss": rng.random() < 0.6, "driver_s_per_call": rng.choice([0, 0.3])}
    defers, call_s = rng.random() < 0.4, rng.choice([0, 0.05])
    for timing in profile["timings"]:
        timing["call_s"] = call_s
        if defers:
            timing["weight_s"] = [seconds * rng.uniform(0.2, 0.6) for seconds in timing["backward_s"]]
    for link in profile.get("links", ()):
        link["relayed"] = bool(link["source"]) and rng.random() < 0.3
    if rng.random() < 0.1:
        profile["batch_statistics"] = "summed"
        profile["layers"][1] |= {"replicable": False, "batch_norms": 2, "statistics_bytes": MB // 10}
    return profile, cluster, rng.choice(OPTIONS)


def step_s(problem, layout):
    """The simulated step; infinite where the layout is not allowed, does not fit, or cannot connect."""
    try:
        usable = problem.allows(layout) and fits(problem, layout)
        return SimulatedStep(problem.setting, layout).step_s if usable else math.inf
    except ConfigError:
        return math.inf


def orders(problem, stages):
    """Every sequence of so many sets of replicas in which no device has more stages than it may."""
    sets = [s for n in range(1, problem.largest + 1) for s in itertools.combinations(problem.devices, n)]
    for order in itertools.product(sets, repeat=stages):
        places = [name for team in order for name in team * (problem.stack if len(team) > 1 else 1)]
        if max(map(places.count, places)) <= problem.stack:
            yield order


def random_layout(problem, rng, every_order):
    """Any devices, cuts, windows, deferral, recomputation and shares. It need not fit."""
    layers, size, order = len(problem.profile.layers), rng.choice(problem.sizes), rng.choice(rng.choice(every_order))
    teams = [tuple(rng.sample(team, len(team))) for team in order]
    layout = problem.layout(teams, [0, *sorted(rng.sample(range(1, layers), len(teams) - 1)), layers], size)
    if layout is None:
        return None
    count, stages = split_batch(problem.profile, size)[0], []
    for stage in layout.stages:
        changes = {"warmup": rng.choice([None, None, count, rng.randint(1, count)])}
        changes["defer"] = rng.choice([None, 0, 1, count]) if problem.defers else None
        changes["shares"] = rng.choice([stage.shares, None, tuple(rng.uniform(1, 3) for _ in stage.devices)])
        if len(problem.recomputes) > 1 and rng.random() < 0.4:
            changes |= {"recompute": True, "recomputed_layers": rng.randint(0, len(range(*stage.layers))) or None}
        stages.append(stage.model_copy(update=changes))
    return Layout(tuple(stages), size, problem.options.schedule or rng.choice(["1f1b"] * 4 + ["gpipe"]))


def fastest_s(problem, below_s=math.inf):
    """The shortest simulated step below `below_s`, by brute force. It knows nothing of the solver's bounds.

    It takes all sizes, orders of replica sets, cuts and windows. For each, all stages defer alike, by 0, 1 or all
    micro-batches or not at all, and every count of recomputed layers is tried that no smaller one makes needless.
    """
    layers = len(problem.profile.layers)
    for size, count in itertools.product(problem.sizes, range(1, layers + 1)):
        for order, inner in itertools.product(
            orders(problem, count), itertools.combinations(range(1, layers), count - 1)
        ):
            layout = problem.layout(order, [0, *inner, layers], size)
            if (
                layout
                and problem.allows(layout)
                and not problem.obstacle(layout)
                and _work_s(problem, layout) < below_s
            ):
                below_s = min([below_s, *(step_s(problem, each) for each in _settings(problem, layout))])
    return below_s


def _work_s(problem, layout):
    """A time that is plainly needed: a lone device's work after the first forward has reached it, or a link's."""
    sizes, until_s, reached_s = microbatch_sizes(problem.profile, layout.microbatch_size), {}, 0.0
    net, sent_bytes = problem.setting.network, problem.setting.sent_bytes(layout)
    for at, stage in enumerate(layout.stages):
        kinds, span = [problem.setting.machines[name].kind for name in stage.devices], slice(*stage.layers)
        own_s = sum(min(problem.layer_s(kind, size)[span].sum() for kind in kinds) for size in sizes) / len(kinds)
        until_s[stage.devices] = until_s.get(stage.devices, reached_s) + own_s
        reached_s += min(problem.setting.tables.work(kind, size)[0, span].sum() for size in sizes for kind in kinds)
        for later in layout.stages[at + 1 : at + 2]:
            pairs = [(net.index[one], net.index[other]) for one in stage.devices for other in later.devices]
            byte_s = sent_bytes[at] * min(net.byte_s[pair] for pair in pairs)
            until_s[at] = reached_s + byte_s * sum(sizes) / len(pairs)
            reached_s += byte_s * min(sizes) + min(net.latency_s[pair] for pair in pairs)
    return max(until_s.values())


def _thrifty(layout):
    """With all layers recomputing, or all but each stage's last."""
    for spared in (0, 1):
        for index, stage in enumerate(layout.stages):
            layout = with_recomputed(layout, index, len(range(*stage.layers)) - spared)
        yield layout


def _settings(problem, layout):
    count, stages = split_batch(problem.profile, layout.microbatch_size)[0], layout.stages
    sizes = itertools.combinations_with_replacement(range(count, 0, -1), len(stages))
    windowed = dict.fromkeys(with_windows(problem.setting, layout, each) for each in sizes)
    counts = [range(len(range(*stage.layers)) + 1) for stage in stages]
    for base, lag in itertools.product(windowed, [None, 0, 1, count] if problem.defers else [None]):
        deferring = replace(base, stages=tuple(stage.model_copy(update={"defer": lag}) for stage in base.stages))
        enough = []
        if not (fits(problem, deferring) or any(fits(problem, thrifty) for thrifty in _thrifty(deferring))):
            continue
        for layers in itertools.product(*counts) if len(problem.recomputes) > 1 else [()]:
            if not any(all(map(int.__le__, less, layers)) for less in enough):
                trial = deferring
                for index, own in enumerate(layers):
                    trial = with_recomputed(trial, index, own)
                if fits(problem, trial):
                    enough.append(layers)
                    yield trial
