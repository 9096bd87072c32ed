"""Rewrites a stage's steps into fewer that compute the same.

An operator costs the host about as much in autograd's backward as in the forward, so each that goes counts twice.
Steps that do nothing are dropped, equal views are made once, common runs of operators become one call into `fused.py`,
and `flatten.py` spares products their views. No value is touched that may share memory with one that is written to.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import torch

from planner.program import fused
from planner.program.flatten import flattened
from planner.program.graph import Node, references
from planner.program.model import Stage
from planner.program.operators import base_name, resolve
from planner.program.steps import Ref, Step
from planner.program.torch_internals import schema

_END = 2**63 - 1
_ADD, _MUL, _SLICE = "aten.add.Tensor", "aten.mul.Tensor", "aten.slice.Tensor"
_ARITHMETIC = frozenset({_ADD, _MUL, "aten.sub.Tensor", "aten.div.Tensor"})
_LITERAL = "aten.lift_fresh_copy.default"
"""What `torch.tensor([1, 2])` in a forward is traced to: a copy of a constant, in case it is written to."""
_VIEWS = frozenset({"aten.unsqueeze.default", "aten.select.int", "aten.expand.default"})
_NEW_MEMORY = frozenset(
    {"linear", "addmm", "mm", "bmm", "matmul", "conv1d", "conv2d", "conv3d", "embedding", "batch_norm", "max_pool2d"}
    | {"scaled_dot_product_attention", "layer_norm", "group_norm", "softmax", "sum", "mean", "cat", "stack"}
    | {"add", "sub", "mul", "div", "pow", "neg", "rsqrt", "sin", "cos", "tanh", "relu", "gelu", "silu", "clone"}
)
"""Operators whose result is none of their arguments. A schema does not tell: `dropout` may return its input."""
_WITH_SIZES = frozenset({"reshape", "view", "expand", "slice", "select", "narrow"})
"""Views of their first argument. The others are sizes, which many values read."""


def simplified(steps: list[Step], stage: Stage, device: torch.device, ranks: Mapping[str, int]) -> list[Step]:
    """The steps of a stage whose weights have these `ranks`, rewritten. A fused step has the name of its last."""
    written = _written(stage)
    # With what crosses between its layers left as it is, a stage is rewritten as each of them is when it is profiled.
    kept = {*stage.graph.outputs, *(name for layer in stage.layers for name in layer.sends), *written}
    scalars = fused.Scalars()
    steps = _Fuser(list(_pruned(steps, kept, ranks)), kept, written, device, scalars).fused()
    steps = flattened(steps, kept, written, ranks)
    return [_with_scalars(step, scalars) for step in steps] if device.type == "cpu" else steps


def _with_scalars(step: Step, scalars: fused.Scalars) -> Step:
    if step.op in _ARITHMETIC and len(step.args) == 2 and not step.kwargs and type(n := step.args[1]) is float and n:
        return step._replace(function=partial(scalars.apply, step.function))
    return step


@lru_cache(maxsize=4096)
def _changed_arguments(op: str, package: str | None) -> list[tuple[int, str]]:
    """The position and the name of each argument that an operator writes to."""
    arguments = schema(resolve(Node(name="node", op=op, package=package))).arguments
    return [(at, each.name) for at, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write]


def _written(stage: Stage) -> set[str]:
    """The values that may share memory with one that is changed in place."""
    todo = list(stage.overwrites)
    for node in stage.graph.nodes:
        if not (node.function or node.op.startswith("python.")):
            for position, name in _changed_arguments(node.op, node.package):
                todo += references([node.args[position : position + 1], node.kwargs.get(name)])
    neighbours: dict[str, list[str]] = defaultdict(list)
    for node in stage.graph.nodes if todo else ():
        if not (node.op.startswith("aten.") and base_name(node) in _NEW_MEMORY and "out" not in node.kwargs):
            only_first = node.op.startswith("aten.") and base_name(node) in _WITH_SIZES
            for name in references(node.args[:1]) if only_first else node.reads:
                neighbours[name].append(node.name)
                neighbours[node.name].append(name)
    found: set[str] = set()
    while todo:
        if (name := todo.pop()) not in found:
            found.add(name)
            todo += neighbours[name]
    return found


def _renamed(argument: Any, names: dict[str, Ref]) -> Any:
    if type(argument) is list:
        return [_renamed(item, names) for item in argument]
    return names.get(argument, argument) if type(argument) is Ref else argument


def _does_nothing(step: Step, literals: Collection[str]) -> bool:
    if step.op == _SLICE:
        return step.args[2:] in ([0, _END], [0, _END, 1]) and not step.kwargs
    if step.op == "aten.dropout.default" and len(step.args) == 3:
        _, rate, training = step.args
        return rate == 0 or (training is False and type(rate) is float and 0 <= rate <= 1)
    return step.op == _LITERAL or (step.op == "aten.detach.default" and step.args[0] in literals)


def _pruned(steps: list[Step], kept: Collection[str], weights: Collection[str]) -> Iterator[Step]:
    """The steps less those that do nothing, and less views that were made before.

    Those of a weight stay. It may be offloaded, and then each reader has a copy of its own, for no longer than it must.
    """
    names: dict[str, Ref] = {}
    views: dict[str, Ref] = {}
    literals = {step.args[0] for step in steps if step.op == _LITERAL and step.args and type(step.args[0]) is Ref}
    for step in steps:
        if not names.keys().isdisjoint(step.node.reads):
            kwargs = {key: _renamed(value, names) for key, value in step.kwargs.items()}
            step = step._replace(args=_renamed(step.args, names), kwargs=kwargs)
        source = step.args[0] if step.args else None
        if type(source) is Ref and source not in weights and step.name not in kept and step.node.grad:
            if _does_nothing(step, literals):
                names[step.name] = source
                continue
            key = f"{step.op}{step.args}{step.kwargs}" if step.op in _VIEWS else None
            if key and views.setdefault(key, Ref(step.name)) != step.name:
                names[step.name] = views[key]
                continue
        yield step


class _Fuser:
    """Finds each run of operators from its last step backwards."""

    def __init__(
        self, steps: list[Step], kept: Collection[str], written: set[str], device: torch.device, scalars: fused.Scalars
    ) -> None:
        self._steps, self._kept, self._written = steps, kept, written
        self._by_name = {step.name: step for step in steps}
        self._readers = Counter(name for step in steps for name in step.reads())
        self._rules = {_MUL: [self._rotation]}
        self._normalize = scalars.rms_normalized if device.type == "cpu" else fused.rms_normalized
        if device.type == "cpu" or (device.type == "cuda" and fused.HAS_RECENT_KERNELS):
            self._rules[_MUL].append(self._rms_norm)
        if device.type == "cpu" and fused.HAS_RECENT_KERNELS:  # With a mask, a GPU's fused kernels take no groups.
            self._rules["aten.scaled_dot_product_attention.default"] = [self._grouped_attention]
        self._last = steps[0] if steps else None
        self._members: list[Step] = []

    def fused(self) -> list[Step]:
        """The steps, with one in the place of each run."""
        found: dict[str, Step] = {}
        for step in self._steps:
            for rule in self._rules.get(step.op, ()):
                self._last, self._members = step, []
                if (made := rule(step)) and self._may_wait(made):
                    for member in self._members:
                        del found[member.name]
                    for each in made[:-1]:
                        found.setdefault(each.name, each)
                    step = self._by_name[step.name] = made[-1]
                    break
            found[step.name] = step
        return list(found.values())

    def _may_wait(self, made: list[Step]) -> bool:
        """Whether what a run reads is still the same at its last step, and stays so until the backward."""
        return all(self._written.isdisjoint(step.reads()) for step in made)

    def _inner(self, value: Any, op: str, count: int) -> list[Any] | None:
        """The `count` arguments of the `op` that makes a value, if nothing else needs that. It then joins the run."""
        step = self._by_name.get(value) if type(value) is Ref else None
        if step is None or step.op != op or len(step.args) != count or step.kwargs or self._last is None:
            return None
        node, last = step.node, self._last.node
        if self._readers[value] != 1 or value in self._kept or (node.grad, node.autocast) != (last.grad, last.autocast):
            return None
        self._members.append(step)
        return step.args

    def _rms_norm(self, step: Step) -> list[Step]:
        """`x * rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)`."""
        if (
            len(step.args) == 2
            and (root := self._inner(step.args[1], "aten.rsqrt.default", 1))
            and (total := self._inner(root[0], _ADD, 2))
            and (mean := self._inner(total[0], "aten.mean.dim", 3))
            and (power := self._inner(mean[0], "aten.pow.Tensor_Scalar", 2))
            and (power, mean[1:], type(total[1])) == ([step.args[0], 2], [[-1], True], float)
        ):
            return [_calling(step, self._normalize, step.args[0], total[1])]
        return []

    def _rotation(self, step: Step) -> list[Step]:
        """`cat([-x[..., half:], x[..., :half]], -1) * table`."""
        if not (
            len(step.args) == 2
            and (joined := self._inner(step.args[0], "aten.cat.default", 2))
            and type(parts := joined[0]) is list
            and (len(parts), joined[1]) == (2, -1)
            and (negated := self._inner(parts[0], "aten.neg.default", 1))
            and (second := self._inner(negated[0], _SLICE, 4))
            and (first := self._inner(parts[1], _SLICE, 4))
        ):
            return []
        (x, dim, half, end), table, node = second, step.args[1], step.node
        if not (type(half) is int and half > 0 and end == _END and first == [x, dim, 0, half] and type(table) is Ref):
            return []
        name = f"{table} signed {half} {node.grad} {node.autocast}"  # No node has a name with a space.
        signed = Step(name, "", fused.signed_table, [table, half], {}, node)
        return [signed, _calling(step, fused.rotated_times, x, dim, half, Ref(name))]

    def _grouped_attention(self, step: Step) -> list[Step]:
        """Attention whose keys and values are each `x.unsqueeze(2).expand(...).reshape(...)`."""
        if len(step.args) < 3 or step.node.draw is not None or "enable_gqa" in step.kwargs:
            return []
        sources, shapes = [], []
        for value in step.args[1:3]:
            if not (
                (flat := self._inner(value, "aten.reshape.default", 2))
                and (wide := self._inner(flat[0], "aten.expand.default", 2))
                and (apart := self._inner(wide[0], "aten.unsqueeze.default", 2))
                and apart[1] == 2
            ):
                return []
            sources.append(apart[0])
            shapes.append([wide[1], flat[1]])
        rest, shared = step.args[3:], []
        if rest and type(mask := rest[0]) is Ref:
            shared = [Step(f"{mask} shared", "", fused.SharedMask, [mask], {}, step.node)]
            rest[0] = Ref(shared[0].name)
        return [*shared, _calling(step, fused.attend_in_groups, step.args[0], *sources, shapes, *rest)]


def _calling(step: Step, function: Any, *args: Any) -> Step:
    return step._replace(op="", function=function, args=list(args))
