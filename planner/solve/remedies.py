"""Changes to the model, its inputs or the cluster, with which a job that fits nowhere might."""

from __future__ import annotations

from collections.abc import Iterator

from planner.cost.layout import Setting
from planner.cost.scaling import enlarged
from planner.errors import PlannerError
from planner.solve.problem import Problem
from planner.spec.cluster import Cluster, DeviceSpec, LinkSpeed
from planner.spec.options import Options
from planner.spec.profile import Layer, Profile

Ladder = Iterator[tuple[str, Problem]]
"""Ever larger changes of one kind, each with the words for it."""

_MOSTLY = 0.5


def smaller_problems(problem: Problem) -> Iterator[Ladder]:
    """Quantizing, shorter inputs, and one more device."""
    profile, cluster = problem.profile, problem.setting.cluster
    frozen = sum(map(_quantizable_bytes, profile.layers))
    if frozen > _MOSTLY * sum(layer.parameter_bytes for layer in profile.layers):
        sizes = {2: "half their size, as from 16 bits to 8", 4: "a quarter of their size, as from 16 bits to 4"}
        changes = {f"quantize the frozen weights to {w}": (_quantized(profile, by), cluster) for by, w in sizes.items()}
        yield ladder_of(problem, changes)
    lengths = {2: "half", 4: "a quarter"}
    # Activations are taken to be in proportion to the length. Temporaries, which may be of weights, stay.
    shorter = {w: enlarged(profile, 1 / by, temporaries=False) for by, w in lengths.items()}
    yield ladder_of(problem, {f"make the inputs {w} as long": (each, cluster) for w, each in shorter.items()})
    largest = max((problem.setting.machines[name] for name in problem.devices), key=lambda each: each.memory_bytes)
    if largest.memory_bytes < float("inf"):
        name = "+".join(["one", *(device.name[:1] for device in cluster.devices)])[:90]
        figures = {"name": name, "kind": largest.hardware, "memory_bytes": int(largest.memory_bytes)}
        twin = DeviceSpec(name="more").model_copy(update=figures)
        link = LinkSpeed(kind="1GbE")  # Whether a plan fits does not depend on its speed.
        larger = cluster.model_copy(update={"devices": (*cluster.devices, twin), "default_link": link})
        yield ladder_of(problem, {f"add one more device like {largest.name}": (profile, larger)})


def ladder_of(problem: Problem, changes: dict[str, tuple[Profile, Cluster]], options: Options | None = None) -> Ladder:
    """The problem with each change, and with other options if given, as far as those do not conflict."""
    options = options or problem.options
    for words, (profile, cluster) in changes.items():
        names = tuple(device.name for device in cluster.devices if device.name not in options.exclude)
        try:
            yield words, Problem(Setting(profile, cluster, names), options, problem.admitted)
        except PlannerError:
            continue


def _quantizable_bytes(layer: Layer) -> int:
    return max(layer.frozen_bytes - layer.anchored_bytes - layer.function_bytes, 0)


def _quantized(profile: Profile, factor: int) -> Profile:
    def smaller(layer: Layer) -> Layer:
        saved = _quantizable_bytes(layer) * (factor - 1) // factor
        sizes = {"parameter_bytes": layer.parameter_bytes - saved, "frozen_bytes": layer.frozen_bytes - saved}
        return layer.model_copy(update=sizes | {"function_bytes": layer.frozen_bytes - saved})

    shared = (w if w.trainable else w.model_copy(update={"bytes": w.bytes // factor}) for w in profile.shared_weights)
    return profile.model_copy(update={"layers": tuple(map(smaller, profile.layers)), "shared_weights": tuple(shared)})
