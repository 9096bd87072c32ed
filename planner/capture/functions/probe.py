"""Tries one node on made-up inputs, to learn what no schema tells of it. What cannot be shown is taken not to hold."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from planner.capture.functions.fold import UNDECLARED_WRITE
from planner.capture.functions.made_up import made_up
from planner.capture.functions.mixing import RowMarks
from planner.capture.outside import watching_calls
from planner.capture.trace import DATA_DEPENDENT, Trace
from planner.errors import CaptureError
from planner.program.compare import NoRandomness, first_difference
from planner.program.graph import Graph, Named, Node, Traced, renamed
from planner.program.interpret import Interpreter, autocast
from planner.program.known_libraries import runs_unknown_code
from planner.program.sizes import evaluate
from planner.program.tagged import torch_value
from planner.program.widening import Arithmetic, unrounded

_SMALL_SIZE = 6
_PARTS = (2, 3)
_SELECTED_IN_A_ROW = 3
_LOUD = 16
Values = dict[str, Any]


class _Habits(NamedTuple):
    draws: bool
    linear: bool
    writes_gradients: bool


class NodeTrial:
    """One node, alone. `symbols` are those of the captured batch."""

    def __init__(self, trace: Trace, node: Node, differentiable: Collection[str], symbols: Mapping[str, int]) -> None:
        self._trace, self._node, self._symbols, self._device = trace, node, dict(symbols), trace.device
        self._trains = [name for name in node.reads if name in differentiable and node.name in differentiable]
        self._interpreter = Interpreter(Graph(nodes=(node,), outputs=(node.name,)), self._device)
        own = trace.values[node.name]
        dtypes = [value.dtype for value in (*map(trace.values.__getitem__, node.reads), own, *own.parts)]
        dtypes += [torch_value("dtype", name) for name in (trace.autocast, node.autocast) if name not in (None, "off")]
        floats = [dtype for dtype in dtypes if dtype is not None and dtype.is_floating_point]
        self._precision = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
        self._arithmetic = Arithmetic(self._precision)
        self._far = 2.0**6 if torch.float16 in floats else 2.0**40
        """A factor that takes a gradient past any threshold, and that rounds nothing."""

    def key(self, *context: Any) -> str:
        """What equal nodes share."""
        trace, node = self._trace, self._node
        names = {name: f"read_{position}" for position, name in enumerate(node.reads)}
        reads = [(v.shape, v.dtype, trace.sizes.get(n), n in self._trains) for n in names if (v := trace.values[n])]
        arguments = renamed([node.args, list(node.kwargs.items())], names)
        return repr((node.op, node.function, arguments, node.grad, node.autocast, reads, context))

    def _settings(self) -> Iterator[tuple[dict[str, int], bool]]:
        """Sizes, small ones first, each with whether the numbers are to be positive, as a root or a logarithm needs."""
        large = sorted({size for size in self._symbols.values() if size > _SMALL_SIZE})
        small = {name: _SMALL_SIZE + large.index(n) if n in large else n for name, n in self._symbols.items()}
        fits = small != self._symbols and self._trace.interface.broken_guard(small) is None
        for symbols in [small, self._symbols] if fits else [self._symbols]:
            yield from ((symbols, positive) for positive in (False, True))

    def _sized(self, symbols: dict[str, int], rows: int | None) -> dict[str, int]:
        symbols = self._trace.interface.with_rows(symbols, rows) if rows else symbols
        return symbols | {DATA_DEPENDENT: _SELECTED_IN_A_ROW * (rows or 2)}

    def _inputs(self, symbols: dict[str, int], positive: bool, names: Sequence[str], seed: int = 0) -> Values:
        inputs: Values = {}
        for number, name in enumerate(names, seed):
            value = self._trace.values[name]
            if value.dtype is None:
                inputs[name] = evaluate(self._trace.sizes.get(name, DATA_DEPENDENT), symbols)
                continue
            inputs[name] = tensor = made_up(value.size(symbols), value.dtype, self._device, number)
            if value.floating and positive:
                tensor.copy_(tensor.abs().add_(0.1).clamp_(max=0.9))
            if value.floating and tensor.dim() > 1 and name in self._trace.weights:
                tensor.mul_(max(tensor.shape[-1], 1) ** -0.5)
        return inputs

    def _seeds(self, symbols: dict[str, int], seed: int) -> list[Tensor]:
        value = self._trace.values[self._node.name]
        return [
            made_up(part.size(symbols), part.dtype or torch.float32, self._device, seed + number)
            for number, part in enumerate(value.parts or [value])
        ]

    def _random_state(self) -> list[int]:
        cuda = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return torch.cat([torch.get_rng_state(), *cuda]).tolist()

    def _run(
        self, inputs: Values, seeds: Sequence[Tensor], *, random: bool = False, marks: RowMarks | None = None
    ) -> Values:
        """The outputs and the gradients. The random state is left as it was."""
        leaves = {name: inputs[name].detach().requires_grad_() for name in self._trains}
        gpus = [self._device] if self._device.type == "cuda" else []
        draws = contextlib.nullcontext() if random or marks else NoRandomness()
        watch = watching_calls() if runs_unknown_code(self._node) and not marks else contextlib.nullcontext()
        with torch.random.fork_rng(devices=gpus), marks.following() if marks else self._arithmetic.run(), draws, watch:
            states = [self._random_state()] if random else []
            with autocast(self._device, self._trace.autocast):
                result = self._interpreter.run(inputs | leaves)[self._node.name]
            outputs = [result] if torch.is_tensor(result) else list(result)
            found: Values = {f"output {index}": unrounded(output).clone() for index, output in enumerate(outputs)}
            states += [self._random_state()] if random else []
            if roots := [index for index, output in enumerate(outputs) if output.requires_grad]:
                with autocast(self._device, "off"):
                    own = [seeds[i].to(outputs[i].dtype) for i in roots]
                    gradients = torch.autograd.grad(
                        [outputs[i] for i in roots], [*leaves.values()], own, allow_unused=True
                    )
                found |= {
                    f"gradient {n}": unrounded(g).clone()
                    for n, g in zip(leaves, gradients, strict=True)
                    if g is not None
                }
            if random:
                self._draws = states[0] != states[1], states[1] != self._random_state()
        return found

    def _same(self, expected: Values, actual: Values, precision: torch.dtype | None = None) -> bool:
        return expected.keys() == actual.keys() and not first_difference(
            expected, actual, precision or self._arithmetic.tolerance
        )

    def _exactly(self, expected: Values, actual: Values) -> bool:
        """Whether two runs of the same kernels on the same sizes agree. Half precision gets no wider tolerance."""
        return self._same(expected, actual, torch.float64 if self._precision == torch.float64 else torch.float32)

    def habits(self) -> _Habits:
        """Whether a Function draws, is linear in its gradients and overwrites them. Raises if it cannot be served."""
        function, failure, found = self._node.function, None, None
        assert function is not None
        for symbols, positive in self._settings():
            try:
                found, telling = self._habits(self._sized(symbols, None), positive)
            except CaptureError:
                raise
            except Exception as error:
                failure = error
                continue
            if telling:
                break
        if found is None and isinstance(function.body, Named):
            raise self._refusal(
                f"fails on made-up inputs ({type(failure).__name__}: {failure}), so it cannot be checked. Make it a "
                "`torch.library.custom_op`, with `register_fake` and `register_autograd`."
            ) from failure
        return found or _Habits(draws=False, linear=False, writes_gradients=True)

    def _refusal(self, reason: str) -> CaptureError:
        return CaptureError(f"The autograd Function {self._trace.place(self._node.name)} {reason}")

    def _habits(self, symbols: dict[str, int], positive: bool) -> tuple[_Habits, bool]:
        inputs, seeds = self._inputs(symbols, positive, self._node.reads), self._seeds(symbols, 100)
        first = self._run(inputs, seeds, random=True)
        draws = self._draws
        for name, fresh in self._inputs(symbols, positive, self._node.reads).items():
            if torch.is_tensor(fresh) and not torch.equal(fresh, inputs[name]):
                raise self._refusal(UNDECLARED_WRITE)
        writes = not all(map(torch.equal, seeds, self._seeds(symbols, 100)))
        if not self._same(first, self._run(inputs, self._seeds(symbols, 100), random=True)):
            raise self._refusal(
                "gives other results at each call, which a worker could not repeat. Draw from torch's own generator, "
                "and pass what changes as an argument."
            )

        def gradients(one: float, other: float) -> Values:
            pairs = zip(self._seeds(symbols, 100), self._seeds(symbols, 200), strict=True)
            found = self._run(inputs, [one * unrounded(a) + other * unrounded(b) for a, b in pairs])
            return {name: value for name, value in found.items() if name.startswith("gradient")}

        linear = not self._trains
        if self._trains and _is_telling(first) and not draws[1]:
            one, other = gradients(1, 0), gradients(0, 1)
            linear = self._same({name: one[name] + 3 * other[name] for name in one}, gradients(1, 3)) and all(
                self._same(one, {name: value / factor for name, value in gradients(factor, 0).items()})
                for factor in (-self._far, 1 / self._far)
            )
        return _Habits(any(draws), linear, writes), _is_telling(first)

    def keeps_rows_apart(self, dims: Mapping[str, int]) -> bool:
        """Whether parts of the batch give what the whole does. `dims` has the reads that have rows, and where."""
        function = self._node.function
        if function and not function.linear and not dims.keys() >= set(self._trains):
            return False  # The micro-batches' gradients of a weight would not add up to the batch's.
        for symbols, positive in self._settings() if dims else ():
            with contextlib.suppress(Exception):  # The Function's own code may raise anything.
                if (verdict := self._apart(dims, symbols, positive)) is not None:
                    return verdict
        return not dims

    def _apart(self, dims: Mapping[str, int], symbols: dict[str, int], positive: bool) -> bool | None:
        rows, reads = sum(_PARTS), self._node.reads
        all_rows, sizes = self._sized(symbols, rows), [name for name in reads if self._trace.values[name].dtype is None]
        inputs, seeds = self._inputs(all_rows, positive, reads), self._seeds(all_rows, 100)
        whole = self._run(inputs, [seed.clone() for seed in seeds])
        if not _is_telling(whole):
            return None
        along = {f"gradient {name}": dim for name, dim in dims.items()}
        for index, (large, small) in enumerate(zip(seeds, self._seeds(self._sized(symbols, 1), 0), strict=True)):
            grown = [dim for dim in range(large.dim()) if large.shape[dim] != small.shape[dim]]
            if len(grown) != 1:
                return False
            along[f"output {index}"] = grown[0]
        totals: Values = {name: 0 for name in whole if name not in along}
        for start, count in zip((0, _PARTS[0]), _PARTS, strict=True):

            def part(tensor: Tensor, dim: int, start: int = start, count: int = count) -> Tensor:
                return tensor.narrow(dim, tensor.shape[dim] // rows * start, tensor.shape[dim] // rows * count)

            expected = {name: part(value, along[name]) for name, value in whole.items() if name in along}
            own = {name: part(inputs[name], dim).contiguous() for name, dim in dims.items()}
            own_seeds = [part(seed, along[f"output {index}"]).contiguous() for index, seed in enumerate(seeds)]
            own |= self._inputs(self._sized(symbols, count), positive, sizes)
            alone = self._run(inputs | own, [seed.clone() for seed in own_seeds])
            totals = {name: total + alone.pop(name) for name, total in totals.items()}
            # The same rows among far larger others show what a maximum, a norm or a threshold takes from those.
            loud = self._inputs(all_rows, positive, list(dims), 300)
            loud = {name: x * _LOUD if x.is_floating_point() else x for name, x in loud.items()}
            loud_seeds = [x * self._far if x.is_floating_point() else x for x in self._seeds(all_rows, 400)]
            for name, dim in dims.items():
                part(loud[name], dim).copy_(own[name])
            for index, seed in enumerate(loud_seeds):
                part(seed, along[f"output {index}"]).copy_(own_seeds[index])
            among = {n: part(x, along[n]) for n, x in self._run(inputs | loud, loud_seeds).items() if n in along}
            if not (self._same(expected, alone) and self._exactly(expected, among)):
                return False
        adds_up = self._same({name: whole[name] for name in totals}, totals)
        return adds_up and self._is_apart_inside(inputs, seeds, dims, along)

    def _is_apart_inside(
        self, inputs: Values, seeds: Sequence[Tensor], dims: Mapping[str, int], along: Mapping[str, int]
    ) -> bool:
        """Whether the operators inside the node keep the two parts apart. Only a known library's may go unseen."""
        function, marks = self._node.function, RowMarks()
        must_show = runs_unknown_code(self._node) or bool(function and isinstance(function.body, Traced))
        if not (must_show or function or self._node.package):
            return True

        def first(tensor: Tensor, dim: int) -> tuple[Tensor, int, int]:
            return tensor, dim, tensor.shape[dim] // sum(_PARTS) * _PARTS[0]

        for name, dim in dims.items():
            marks.mark(*first(inputs[name], dim))
        for index, seed in enumerate(seeds):
            marks.mark(*first(seed, along[f"output {index}"]))
        found = self._run(inputs, seeds, marks=marks)
        if marks.mixed or (must_show and not marks.followed):
            return False
        return all(marks.is_apart(*first(found[n], along[n])) for n in found.keys() & along.keys())


def _is_telling(found: Values) -> bool:
    """Whether a comparison of these values could fail."""
    floats = [value for value in found.values() if value.is_floating_point() or value.is_complex()]
    return all(value.isfinite().all() and value.any() for value in floats)


def with_habits(trace: Trace, differentiable: Collection[str], symbols: Mapping[str, int]) -> Trace:
    """Note on each Function's node what a trial shows of it."""

    def examined(position: int, node: Node) -> Node:
        if node.function is None:
            return node
        probe = NodeTrial(trace, node, differentiable, symbols)
        if (key := probe.key()) not in trace.verdicts:
            trace.verdicts[key] = probe.habits()
        draws, linear, writes = trace.verdicts[key]
        changes = {"linear": linear, "writes_gradients": writes or node.function.writes_gradients}
        draw = position if draws and node.draw is None else node.draw
        return node.replace(function=node.function.model_copy(update=changes), draw=draw)

    return replace(trace, nodes=tuple(examined(position, node) for position, node in enumerate(trace.nodes)))
