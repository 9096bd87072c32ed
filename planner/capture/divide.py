"""Divides a trace between the driver, which sees the whole batch, and the stages, which see a micro-batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch

from planner.capture import tree
from planner.capture.effects import DRIVER_BUFFER_BYTES
from planner.capture.losses import additive_losses, loss_in, reduction_of
from planner.capture.positions import BatchDim, Positions
from planner.capture.rows import movers
from planner.capture.time_major import flattened_on_the_driver
from planner.capture.trace import DATA_DEPENDENT, Trace, Value
from planner.errors import CaptureError
from planner.program.graph import Graph, Node, free_names, ref, references
from planner.program.model import Guard, Program, Result
from planner.program.operators import base_name, is_pointwise, named_arguments, takes_batch_statistics
from planner.program.sizes import Expression, evaluate, symbols_in

_TAIL_WEIGHT_BYTES = 2**12
_ALONG_A_DIM = frozenset(
    {"softmax", "_softmax", "log_softmax", "_log_softmax", "cumsum", "cumprod", "logcumsumexp", "cummax", "cummin"}
    | {"flip", "roll", "sort", "argsort"}
)
"""Operators that keep a dimension's size, yet mix what lies along it."""
_NO_GRADIENT = frozenset({"detach", "zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like"})
_TRIED_ROWS = (1, 2, 3, 1009)
_IRREGULAR: Literal["irregular"] = "irregular"


class SamplesDepend(CaptureError):
    """The model cannot be run on parts of this batch."""


class WeightsDepend(SamplesDepend):
    """Weights, or random draws, meet a value of the whole batch."""

    written: tuple[str, ...] = ()
    """The buffers that such values are written to."""


class RowsMove(SamplesDepend):
    """An operator is not known to keep the rows of the batch apart."""

    def __init__(self, place: str) -> None:
        super().__init__(f"{place} may move data between the rows of the batch")


class RowsCounted(RowsMove):
    """A value depends on a row's number. Along a sequence that is a position, and no sign that rows move."""


@dataclass(frozen=True)
class Division:
    """A trace, divided into the driver's prologue and epilogue and the body that the stages share."""

    trace: Trace
    program: Program
    """The program, with no stages yet."""
    body: tuple[Node, ...]
    """What the stages compute."""
    rebuilt: frozenset[str]
    """The nodes of the body that follow from the inputs alone. Each stage that needs one computes it itself."""
    differentiable: frozenset[str]
    loss: str | None
    """The output that is the loss. The program names it too if its backward can start before the call returns."""
    doubtful: bool
    """Exact, but perhaps along the wrong dimension: the driver has to move rows, or no result depends on the split."""


def _idle_inputs(trace: Trace) -> set[str]:
    """The inputs of which nothing is used, not even a size, as with the features that a hook last stored."""
    read = {*trace.outputs, *(name for node in trace.nodes for name in node.reads)}
    sizes = [*trace.sizes.values(), *(guard.condition for guard in trace.interface.guards)]
    sizes += [size for name in read for size in trace.values[name].shape or ()]
    used = set().union(*map(symbols_in, sizes))
    shapes = zip(trace.interface.inputs, trace.interface.shapes, strict=True)
    return {name for name, shape in shapes if name not in read and used.isdisjoint(shape)}


def batch_candidates(trace: Trace, symbols: dict[str, int]) -> Iterator[tuple[int, tuple[str, ...]]]:
    """The dimensions, each with its symbols, that may be the batch's: likeliest first, and time-major ones last.

    Sizes that are equal by chance have different symbols, so a `[length, length]` mask is no candidate whatever the
    batch size. Labels that are only ever flattened keep a symbol of their own, and are taken along by their size.
    """
    interface = trace.interface
    idle = _idle_inputs(trace)
    shapes = [() if name in idle else trace.values[name].shape or () for name in interface.inputs]
    seen = set()
    for dim in (0, 1):
        leading = [shape[dim] for shape in shapes if len(shape) > dim and isinstance(shape[dim], str)]
        for symbol in leading:
            if any(shape.count(symbol) > 1 for shape in shapes):
                continue
            alike = {
                other
                for other in leading
                if symbols[other] == symbols[symbol] and not any(other in s[:dim] + s[dim + 1 :] for s in shapes)
            }
            for group in (alike | {symbol}, {symbol}):
                members = tuple(
                    own
                    for owns, shape in zip(interface.shapes, shapes, strict=True)
                    for own, merged in zip(owns, shape, strict=False)
                    if isinstance(merged, str) and merged in group
                )
                if members not in seen:
                    seen.add(members)
                    yield dim, members
        if not seen and any(shape[:1] == (1,) for shape in shapes):  # A batch of one.
            return


def divide(trace: Trace, batch_symbols: tuple[str, ...], symbols: dict[str, int]) -> Division:
    """Divide a trace along `batch_symbols`; without any, the stages do everything. `symbols` are the traced batch's."""
    equal = [Guard(condition=["Equality", batch_symbols[0], other]) for other in batch_symbols[1:]]
    interface = trace.interface.model_copy(
        update={"batch_symbols": batch_symbols, "guards": (*trace.interface.guards, *equal)}
    )
    trace = replace(trace, interface=interface)
    divider = _Divider(additive_losses(trace) if batch_symbols else trace, symbols)
    trace, flattening = flattened_on_the_driver(divider.positions)
    if flattening:
        divider = _Divider(trace, symbols)
        divider.mixing |= flattening
    return divider.division()


def early_values(trace: Trace, differentiable: frozenset[str]) -> set[str]:
    """What follows from the inputs alone: no parameter, no randomness and no gradient has a part in it."""
    small = {
        name
        for name in trace.weights.keys() - trace.parameters
        if trace.values[name].nbytes({}) <= DRIVER_BUFFER_BYTES and not trace.writers(name)
    }
    sources = {*trace.interface.inputs, *trace.constants, *trace.sizes, *small} - differentiable
    spoilt: frozenset[int] = frozenset()
    while True:
        early = set(sources)
        for node in trace.nodes:
            unspoilt = node.draw is None and not trace.values[node.name].storages & spoilt
            if unspoilt and all(name in early for name in trace.needs[node.name]):
                early.add(node.name)
        written = frozenset().union(*(storages for name, storages in trace.writes.items() if name not in early))
        if written == spoilt:
            return early
        spoilt = written


def differentiable_values(trace: Trace) -> frozenset[str]:
    """The values that a gradient can reach."""
    found = set(trace.roots)
    for node in trace.nodes:
        passes = node.grad and trace.values[node.name].floating and base_name(node) not in _NO_GRADIENT
        if passes and any(name in found for name in trace.needs[node.name]):
            found.add(node.name)
    # A value that is filled in place gets its gradient after it was made.
    filled = frozenset().union(*(storages for name, storages in trace.writes.items() if name in found))
    attached = (node.name for node in trace.nodes if base_name(node) != "detach")
    return frozenset(found.union(name for name in attached if trace.values[name].storages & filled))


def _hands_values_to_rows(node: Node, value: Value) -> bool:
    return (is_pointwise(node) and value.floating) or base_name(node) in ("index", "index_select", "gather", "take")


class _Divider:
    def __init__(self, trace: Trace, symbols: dict[str, int]) -> None:
        self.trace, self.symbols = trace, symbols
        self.batch = set(trace.interface.batch_symbols)
        self.differentiable = differentiable_values(trace)
        self.early = early_values(trace, self.differentiable)
        self.dims = {name: self._batch_dim(value) for name, value in trace.values.items()}
        self.positions = Positions(trace, self.dims, symbols)
        moving, counting = movers(self.positions, self.differentiable, symbols) if self.batch else (set(), set())
        self._only_counting = counting - moving
        self.movers = {name: name for name in moving | counting}
        """The nodes that may move data between rows, each with the operator to name for it."""
        self.mixing = {node.name for node in trace.nodes if self._mixes(node)}
        self.merges: dict[str, Literal["sum", "mean"]] = {}

    def _batch_dim(self, value: Value) -> BatchDim:
        """The one dimension that grows in proportion to the batch."""
        if value.parts:
            dims = [self._batch_dim(part) for part in value.parts]
            return _IRREGULAR if _IRREGULAR in dims or len({dim is None for dim in dims}) > 1 else dims[0]
        if not self.batch:
            return None
        growth = [self._growth(size) for size in value.shape or ()]
        found = [dim for dim, grows in enumerate(growth) if grows is not None]
        if not found:
            return None
        return found[0] if len(found) == 1 and growth[found[0]] else _IRREGULAR

    def _growth(self, size: Expression) -> bool | None:
        """Whether a size grows in proportion to the batch, or None if it does not change with it. It goes by values,
        since sympy leaves the batch's symbol in sizes from which it cancels."""
        if DATA_DEPENDENT in symbols_in(size):
            return True
        if not symbols_in(size) & self.batch:
            return None
        try:
            sizes = [evaluate(size, self.trace.interface.with_rows(self.symbols, rows)) for rows in _TRIED_ROWS]
        except ArithmeticError:
            return False
        return None if len(set(sizes)) == 1 else sizes == [rows * sizes[0] for rows in _TRIED_ROWS]

    def _mixes(self, node: Node) -> bool:
        """Whether a node makes one sample's value depend on another's, by its shapes or by positions."""
        own, read = self.dims[node.name], [self.dims[name] for name in node.reads]
        if node.name in self.movers or own == _IRREGULAR or _IRREGULAR in read:
            return True
        if node.name in self.early and node.name in self.trace.floats:  # The driver has the batch's sizes, and no wait.
            return bool(self.batch)
        if node.draw is not None and base_name(node).startswith(("randperm", "randint")):
            named = named_arguments(node)  # Numbers up to the batch size are drawn to pick other samples.
            bounds = references([named.get("n"), named.get("high")])
            if any(self._growth(self.trace.sizes.get(name, 0)) is not None for name in bounds):
                return True
        if own is None:
            return any(dim is not None for dim in read) and base_name(node) not in ("sym_size", "sym_numel")
        if base_name(node).rstrip("_") in _ALONG_A_DIM and read[0] is not None:
            named, rank = named_arguments(node), len(self.trace.values[node.reads[0]].shape or ())
            along = named.get("dim", named.get("dims", -1))
            return along == [] or read[0] in [dim % rank for dim in (along if isinstance(along, list) else [along])]
        return False

    def _routing(self) -> tuple[set[str], dict[str, str]]:
        """The nodes that stay within a micro-batch though they mix its samples, and the values that follow from a
        count of a router's choices, each with the node that counted.

        A mixture of experts sorts and counts its tokens only to put them back in place; the comparison with the plain
        model decides whether it really does. What a router's loss counts does not stay: it is summed over the batch.
        """
        trace = self.trace
        discrete, chosen, counts = set[str](), set[str](), dict[str, str]()
        for node in trace.nodes:
            name, value = node.name, trace.values[node.name]
            later = [read for read in trace.needs[name] if read not in self.early]
            if name in self.early:
                continue
            if not value.floating or (node.draw is None and all(read in discrete for read in later)):
                discrete.add(name)
                if any(read in chosen or base_name(trace.by_name.get(read, node)) == "topk" for read in later):
                    chosen.add(name)
            counted = [read for read in later if read in counts]
            if name in chosen and name in self.mixing and self.dims[name] is None:
                counts[name] = name
            elif counted and self.dims[name] is None:
                counts[name] = counts[counted[0]]
            elif counted and (_hands_values_to_rows(node, value) or trace.values[counted[0]].floating):
                raise RowsMove(trace.place(name))  # Routing takes counts as sizes and offsets, never as values.
        others = trace.by_name.keys() - discrete - self.early - self.mixing
        local = trace.ancestors(name for name in others if isinstance(self.dims[name], int)) & chosen
        for node in trace.ordered(local & self.mixing):
            # A token's place in its expert's queue, which a capacity cuts off, depends on all the rows before it.
            if base_name(node).startswith("cum"):
                raise RowsMove(trace.place(node.name))
        return local, counts

    def _supplied(self) -> dict[str, str]:
        """The early values that mix samples, each with the node that began it. The driver has the batch for them."""
        supplied: dict[str, str] = {}
        for node in self.trace.nodes:
            inherited = (supplied[need] for need in self.trace.needs[node.name] if need in supplied)
            cause = next(inherited, node.name if node.name in self.mixing else None)
            if cause and node.name in self.early:
                supplied[node.name] = cause
        return supplied

    def _keep_whole(self, supplied: dict[str, str]) -> None:
        """Nothing tells which rows a supplied value's elements belong to, if the data decides how many there are."""
        values = self.trace.values
        for node in self.trace.nodes:
            for read in node.reads if node.name not in self.early else ():
                sized_by_it = values[read].shape is None and not values[read].parts and values[node.name].ragged
                if read in supplied and (values[read].ragged or sized_by_it):
                    self.movers.setdefault(node.name, supplied[read])
                    self.mixing.add(node.name)

    def _epilogue(self, local: set[str]) -> dict[str, str]:
        """The nodes that need the whole batch, each with the node that began it."""
        trace = self.trace
        overwritten: frozenset[int] = frozenset()
        while True:
            epilogue: dict[str, str] = {}
            for node in trace.nodes:
                name, needs = node.name, trace.needs[node.name]
                if name in self.early:
                    continue
                cause = next(
                    (epilogue.get(need, need) for need in needs if need in epilogue or need in self.merges), None
                )
                storages = trace.values[name].storages & overwritten
                if cause is not None:
                    epilogue[name] = cause
                    self.merges.pop(name, None)
                elif name in self.mixing and name not in local:
                    regular = all(self.dims[read] != _IRREGULAR for read in node.reads) and self.dims[name] is None
                    if regular and name not in self.movers and (merge := reduction_of(node, trace)):
                        self.merges[name] = merge
                    else:
                        epilogue[name] = name
                elif name not in trace.writes and any(storages & trace.values[read].storages for read in node.reads):
                    epilogue[name] = name  # A view through which the epilogue writes must be made where its base is.
            written = frozenset().union(*(trace.writes.get(name, ()) for name in epilogue))
            if written <= overwritten:
                return epilogue
            overwritten |= written

    def _refuse_weights_in(self, epilogue: dict[str, str], counts: dict[str, str]) -> None:
        trace = self.trace
        buffers = frozenset().union(*(trace.values[name].storages for name in trace.weights))
        for name, cause in epilogue.items():
            node = trace.by_name[name]
            shapes = [trace.values[read].shape or () for read in node.reads if read in trace.parameters]
            large = self.dims[name] is not None and any(shape not in ((), (1,)) for shape in shapes)
            large = large or any(
                read in trace.weights and trace.values[read].nbytes({}) > _TAIL_WEIGHT_BYTES for read in node.reads
            )
            if large or node.draw is not None or trace.writes.get(name, frozenset()) & buffers:
                if cause in self.movers:
                    raise (RowsCounted if cause in self._only_counting else RowsMove)(trace.place(self.movers[cause]))
                if counted := trace.ordered(trace.ancestors([name], epilogue) & counts.keys()):
                    raise RowsMove(trace.place(counts[counted[0].name]))
                error = WeightsDepend(f"{trace.place(cause)} combines samples, and {trace.place(name)} builds on that")
                error.written = tuple(key for own, key in trace.weights.items() if epilogue.keys() & trace.writers(own))
                raise error

    def _refuse_local(self, results: dict[str, Result], writers: list[str], counts: dict[str, str]) -> None:
        """Raise if a value that holds only within a micro-batch would leave it: a position, or one of the `counts`
        that route its tokens."""
        trace = self.trace
        for name in (*results, *writers):
            joined = name in results and results[name].merge == "concat"
            origin = self.positions.local.get(name) if joined else counts.get(name)
            if joined and not origin and name in self.positions.chosen:
                # The choices of several layers, one after the other, are not in the order of the rows.
                origin = next((n.name for n in trace.ordered(trace.ancestors([name])) if self._stacks_rows(n)), None)
            if origin:
                raise RowsMove(trace.place(origin))

    def _stacks_rows(self, node: Node) -> bool:
        if base_name(node) not in ("cat", "concat", "concatenate") or len(node.reads) < 2:
            return False
        return named_arguments(node)["dim"] % len(self.trace.values[node.name].shape or (1,)) == self.dims[node.name]

    def _result(self, name: str) -> Result:
        dim, differentiable = self.dims[name], name in self.differentiable
        if name in self.merges:
            return Result(merge=self.merges[name], differentiable=differentiable)
        if isinstance(dim, int):
            return Result(merge="concat", dim=dim, differentiable=differentiable)
        numbers = {each for each, value in self.trace.values.items() if value.shape is None and not value.parts}
        counted = self.trace.ordered(self.trace.ancestors([name], numbers) & numbers)
        counts = any(base_name(node) in ("sym_size", "sym_numel") for node in counted)
        return Result(merge="sum" if counts else "first", differentiable=differentiable)

    def _loss(self) -> str | None:
        trace = self.trace
        loss = loss_in(tree.unflatten(trace.output_shape, trace.outputs))
        is_loss = isinstance(loss, str) and loss in self.differentiable and trace.values[loss].shape in ((), (1,))
        return loss if is_loss else None

    def _starts_early(self, loss: str, epilogue: dict[str, str], results: dict[str, Result]) -> bool:
        """Whether a backward from a guess at the results' gradients is likely to be a multiple of the real one. Those
        of a router's loss depend on the whole batch's counts."""
        trace = self.trace
        if any(node.function and not node.function.linear and node.name not in epilogue for node in trace.nodes):
            return False
        reached = trace.ancestors([loss], epilogue) & results.keys()
        return all(trace.values[name].shape in ((), (1,), None) for name in reached) and bool(
            reached & self.differentiable
        )

    def _stateful(self) -> bool:
        """Whether an output depends on a buffer that changes. Normalisation updates its statistics, but uses none."""
        trace = self.trace
        changed = trace.written & frozenset().union(*(trace.values[name].storages for name in trace.weights))
        return any(
            trace.values[read].storages & changed
            for node in trace.ordered(trace.ancestors(trace.outputs))
            if "running_mean" not in named_arguments(node)
            for read in node.reads
        )

    def _sums_statistics(self, body: tuple[Node, ...], results: dict[str, Result]) -> bool:
        """Whether replicas can share the rows. A replay may have other replicas, so no random mask may depend on them.
        The call has to move running statistics, and no other buffer."""
        trace = self.trace
        changed = {name for name in trace.weights if trace.writers(name)}
        norms = [node for node in body if takes_batch_statistics(node)]
        return (
            bool(norms and changed)
            and changed <= trace.statistics
            and all(node.op == "aten.batch_norm.default" and self.dims[node.name] == 0 for node in norms)
            and not any(trace.values[name].ragged for name in (*results, *(node.name for node in norms)))
            and not any(node.draw is not None or named_arguments(node).get("sparse") for node in body)
        )

    def _for_stage(self, node: Node, whole_sizes: dict[str, object]) -> Node:
        if node.draw is not None and self.dims[node.name] is None:
            return node.replace(shared_draw=True)
        if base_name(node).rstrip("_") in ("div", "mul") and self.trace.values[node.name].floating:
            size = node.args[1].get("ref") if isinstance(node.args[1], dict) else None
            if size in self.trace.sizes and symbols_in(self.trace.sizes[size]) & self.batch:
                whole_sizes[f"whole_{size}"] = self.trace.sizes[size]
                return node.replace(args=(node.args[0], ref(f"whole_{size}"), *node.args[2:]))
        return node

    def division(self) -> Division:
        trace = self.trace
        local, counts = self._routing() if self.batch else (set(), {})
        supplied = self._supplied()
        self._keep_whole(supplied)
        epilogue = self._epilogue(local - self.movers.keys())

        # What is returned counts with all that was written to it; so do checks, and writes to buffers.
        finals = [writer for name in (*trace.outputs, *trace.weights) for writer in trace.writers(name)]
        checks = [node.name for node in trace.nodes if base_name(node).startswith("_assert")]
        live = trace.ancestors([*trace.outputs, *finals, *checks])
        epilogue = {name: cause for name, cause in epilogue.items() if name in live}
        self._refuse_weights_in(epilogue, counts)
        epilogue_nodes = trace.ordered(epilogue)
        wanted = free_names(epilogue_nodes, trace.outputs)
        known = self.early | set(trace.interface.inputs)
        results = {name: self._result(name) for name in wanted if name not in known}
        self._refuse_local(results, finals, {name: at for name, at in counts.items() if at in local})

        own = (live & trace.by_name.keys()) - self.early - epilogue.keys()
        in_body = trace.ancestors(own, trace.by_name.keys() - supplied.keys()) - supplied.keys()
        whole_sizes: dict[str, object] = {}
        body = tuple(
            self._for_stage(node, whole_sizes) if node.name in own else node for node in trace.ordered(in_body)
        )
        fed = [name for name in free_names(body) if name in supplied or name in trace.interface.inputs]

        from_prologue = [name for name in (*wanted, *fed, *trace.conditions, *checks) if name in self.early]
        from_prologue += [writer for name in from_prologue for writer in trace.writers(name)]
        prologue = Graph(
            nodes=trace.ordered(trace.ancestors(from_prologue)), outputs=tuple(dict.fromkeys(from_prologue))
        )
        loss = self._loss()
        program = Program(
            interface=trace.interface,
            sizes=trace.sizes,
            whole_sizes=whole_sizes,
            split_dims={name: dim for name in fed if isinstance(dim := self.dims[name], int)},
            prologue=prologue,
            prologue_weights={name: trace.weights[name] for name in prologue.inputs if name in trace.weights},
            conditions=trace.conditions,
            stages=(),
            results=results,
            epilogue=Graph(
                nodes=epilogue_nodes, outputs=tuple(name for name in dict.fromkeys(trace.outputs) if name in epilogue)
            ),
            outputs=trace.outputs,
            loss=loss if loss and self._starts_early(loss, epilogue, results) else None,
            autocast=trace.autocast,
            stateful=self._stateful(),
            sums_statistics=self._sums_statistics(body, results),
        )
        rebuilt = frozenset(node.name for node in body if node.name in self.early)
        moves = bool(epilogue.keys() & self.movers.keys() - self._only_counting)  # A contrastive loss's labels count.
        doubtful = moves or all(result.merge == "first" for result in results.values())
        return Division(trace, program, body, rebuilt, self.differentiable, loss, doubtful)


def lowest_precision(trace: Trace) -> torch.dtype:
    """The coarsest floating-point dtype in a trace."""
    dtypes = {value.dtype for value in trace.values.values() if value.dtype is not None and value.floating}
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
