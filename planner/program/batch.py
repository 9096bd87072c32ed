"""The driver's side of one call: from the batch to micro-batches, and from their results to the outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, Dict

import torch

from planner.compat import zip_strict
from planner.program.graph import Graph
from planner.program.interpret import Interpreter, autocast
from planner.program.model import Program
from planner.program.sizes import evaluate

Values = Dict[str, Any]

_MAX_SEEDS = 4096


def _leading_to(graph: Graph, output: str) -> Graph:
    nodes, needed = [], {output}
    for node in reversed(graph.nodes):
        if node.name in needed:
            nodes.append(node)
            needed.update(node.reads)
    return Graph(nodes=tuple(reversed(nodes)), outputs=(output,))


class PrePostGraph:
    """The prologue and the epilogue of a program, ready to run."""

    def __init__(self, program: Program, constants: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self.program, self.constants, self.device = program, constants, device
        self._prologue = Interpreter(program.prologue, device)
        self._epilogue = Interpreter(program.epilogue, device)
        self._loss = Interpreter(_leading_to(program.epilogue, program.loss), device) if program.loss else None
        self._seeds: dict[str, dict[str, torch.Tensor]] = {}

    def start(
        self, inputs: Sequence[torch.Tensor], symbols: dict[str, int], read: Callable[[str], torch.Tensor]
    ) -> Values | None:
        """All that is known before any stage runs, or None if the model would now take another branch."""
        program = self.program
        values: Values = {**self.constants, **dict(zip_strict(program.interface.inputs, inputs))}
        values.update(
            {name: evaluate(size, symbols) for name, size in ({**program.sizes, **program.whole_sizes}).items()}
        )
        weights = {name: read(key).to(self.device) for name, key in program.prologue_weights.items()}
        with torch.no_grad(), autocast(self.device, program.autocast):
            values.update(self._prologue.run({**values, **weights}))
        return values if all(bool(values[name]) == taken for name, taken in program.conditions.items()) else None

    def finish(self, values: Values) -> list[Any]:
        """The outputs, from `values` and the results among them. None stands for a result that was not fetched."""
        with autocast(self.device, self.program.autocast):
            values = {**values, **self._epilogue.run(values)}
        return [values.get(name) for name in self.program.outputs]

    def loss_seeds(self, values: Values) -> dict[str, torch.Tensor]:
        """The loss's gradient with respect to each result, as far as it can be told before they are known.

        It is exact where the loss is linear in them. Where it is not, the real gradient shows that later.
        """
        assert self._loss is not None
        given = [values.get(name) for name in self._loss.graph.inputs]
        if any(torch.is_tensor(each) and each.numel() != 1 for each in given):
            return self._differentiate_loss(values)
        key = repr([each.item() if torch.is_tensor(each) else each for each in given])  # Such as the count of labels.
        if key not in self._seeds:
            self._seeds = {} if len(self._seeds) >= _MAX_SEEDS else self._seeds
            self._seeds[key] = self._differentiate_loss(values)
        return self._seeds[key]

    @torch.enable_grad()  # It is asked within the forward of an autograd Function.
    def _differentiate_loss(self, values: Values) -> dict[str, torch.Tensor]:
        program = self.program
        assert self._loss is not None and program.loss is not None
        ones = {
            name: torch.ones((), dtype=torch.float64, device=self.device, requires_grad=result.differentiable)
            for name, result in program.results.items()
            if name in self._loss.graph.inputs
        }
        leaves = {name: one for name, one in ones.items() if one.requires_grad}
        try:
            # The script may have the call under checkpointing, whose hooks must not see what is saved here.
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda own: own):
                loss = self._loss.run({**values, **{name: one.clone() for name, one in ones.items()}})[program.loss]
            seeds = torch.autograd.grad(loss, list(leaves.values()))
        except (RuntimeError, TypeError):  # The stand-ins did not suit the epilogue; any guess is a valid one.
            seeds = tuple(one.detach() for one in leaves.values())
        usable = all(seed.isfinite() and seed != 0 for seed in seeds)
        return {name: seed if usable else torch.ones_like(seed) for name, seed in zip_strict(leaves, seeds)}


class Batch:
    """One call's values, cut into micro-batches of the given numbers of rows."""

    def __init__(self, program: Program, values: Values, symbols: dict[str, int], parts: Sequence[int]) -> None:
        self.program, self.values, self.parts, self.symbols = program, values, parts, symbols
        self._rows = sum(parts)
        self._starts = [0, *accumulate(parts)]
        self._lengths: dict[str, list[int]] = {}
        self._sizes = {
            rows: {name: evaluate(size, own) for name, size in program.sizes.items()}
            for rows in set(parts)
            for own in [program.interface.with_rows(symbols, rows) if program.sizes else symbols]
        }

    def resplit(self, feeds: Mapping[str, Sequence[Any]], parts: Sequence[int]) -> Batch:
        """The batch that gave `feeds`, in other micro-batches. No result's size may depend on the data."""
        dims = self.program.split_dims
        whole = {name: torch.cat(list(each), dims[name]) if name in dims else each[0] for name, each in feeds.items()}
        batch = Batch(self.program, {**self.values, **whole}, self.symbols, parts)
        batch._lengths = {name: [sum(old) // self._rows * n for n in parts] for name, old in self._lengths.items()}
        return batch

    def feed(self, name: str, microbatch: int) -> Any:
        """One micro-batch's part of an input, a supplied value or a size."""
        if name in self.program.sizes:
            return self._sizes[self.parts[microbatch]][name]
        return self._piece(name, self.values[name], microbatch)

    def _piece(self, name: str, value: Any, microbatch: int) -> Any:
        dim = self.program.split_dims.get(name)
        if dim is None:
            return value
        each = value.shape[dim] // self._rows
        return value.narrow(dim, self._starts[microbatch] * each, self.parts[microbatch] * each)

    def merge(self, name: str, pieces: Sequence[Any]) -> Any:
        """Make the whole batch's result from those of its micro-batches."""
        result = self.program.results[name]
        if result.merge == "concat":
            self._lengths[name] = [piece.shape[result.dim] for piece in pieces]
        if len(pieces) == 1 or result.merge == "first":
            return pieces[0]
        if result.merge == "concat":
            return torch.cat(list(pieces), result.dim)
        if not isinstance(pieces[0], torch.Tensor):
            return sum(pieces)
        if result.merge == "mean":
            pieces = [piece * (rows / self._rows) for piece, rows in zip_strict(pieces, self.parts)]
        return torch.stack(list(pieces)).sum(0)

    def share_gradient(self, name: str, gradient: torch.Tensor) -> list[torch.Tensor | None]:
        """The backward of `merge`."""
        result, count = self.program.results[name], len(self.parts)
        if count == 1 or result.merge == "first":
            return [gradient, *[None] * (count - 1)]
        if result.merge == "concat":
            each = gradient.shape[result.dim] // self._rows
            return list(gradient.split(self._lengths.get(name) or [each * rows for rows in self.parts], result.dim))
        return [gradient * (rows / self._rows) if result.merge == "mean" else gradient for rows in self.parts]

    def gather_gradient(self, name: str, pieces: Sequence[tuple[int, torch.Tensor]]) -> torch.Tensor:
        """The backward of `feed`. Several stages may have a piece for one micro-batch."""
        total = torch.zeros_like(self.values[name], requires_grad=False)
        for microbatch, piece in pieces:
            self._piece(name, total, microbatch).add_(piece.to(total.device))
        return total


def stage_interpreters(pre_post: PrePostGraph) -> list[Interpreter]:
    """An interpreter for each stage of a program, in this process."""
    return [Interpreter(stage.graph, pre_post.device, stage=stage) for stage in pre_post.program.stages]


def run_in_process(
    pre_post: PrePostGraph,
    weights: Mapping[str, torch.Tensor],
    values: Values,
    symbols: dict[str, int],
    parts: Sequence[int],
    operators: Mapping[str, Callable[..., Any]] | None = None,
    interpreters: Sequence[Interpreter] | None = None,
) -> list[Any]:
    """The outputs of a program whose stages all run here. What crosses a cut is copied, as the network would.

    `operators` replace those of some nodes. Several runs may share their `interpreters`, as a worker's calls do.
    """
    program = pre_post.program
    batch = Batch(program, values, symbols, parts)
    interpreters = interpreters or stage_interpreters(pre_post)
    pieces: dict[str, list[Any]] = {name: [] for name in program.results}
    before = {name: weights[stage.weights[name]].clone() for stage in program.stages for name in stage.once}
    for microbatch in range(len(parts)):
        crossing: Values = {}
        for stage, interpreter in zip_strict(program.stages, interpreters):
            inputs = {**pre_post.constants, **{name: weights[key] for name, key in stage.weights.items()}, **crossing}
            inputs.update({name: before[name].clone() for name in stage.once if microbatch})
            with autocast(pre_post.device, program.autocast):
                feeds = {name: batch.feed(name, microbatch) for name in stage.feeds}
                made = interpreter.run({**inputs, **feeds}, operators=operators)
            made = {name: value.clone() if torch.is_tensor(value) else value for name, value in made.items()}
            crossing = {name: made[name] for name in stage.sends}
            for name in stage.results:
                pieces[name].append(made[name])
    return pre_post.finish({**values, **{name: batch.merge(name, each) for name, each in pieces.items()}})
