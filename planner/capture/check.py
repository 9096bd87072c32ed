"""Compares a captured program with the plain model on a few rows, with randomness taken out."""

from __future__ import annotations

import contextlib
import random
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from planner.capture import tree
from planner.capture.branches import steered
from planner.capture.call import ModuleCall, untouched, untouched_tensors
from planner.capture.cuts import Chain
from planner.capture.divide import SamplesDepend, lowest_precision
from planner.capture.effects import STATE_REMEDY, Effects, KeptSlot, WritesState, kept_buffer, texts_in
from planner.capture.handovers import HandoverLog, Handovers
from planner.capture.instructions import Instructions, first_divergence, noting_instructions
from planner.capture.memory import size_bytes
from planner.capture.on_host import libraries_see_the_gpu, refuse_unknown_kernel, stands_for_a_gpu
from planner.capture.reentrant import RUNS_TWICE, recomputed
from planner.capture.slots import ABSENT, StateSlot
from planner.capture.state import StateSnapshot
from planner.capture.trace import Trace
from planner.errors import CaptureError
from planner.program.batch import Batch, PrePostGraph, run_in_process, stage_interpreters
from planner.program.collector import collect_new
from planner.program.compare import NoRandomness, condensed, first_difference, probe_gradients
from planner.program.graph import Graph, Node
from planner.program.interpret import Interpreter
from planner.program.model import Program
from planner.program.operators import base_name, named_arguments, normalises_over_batch, with_argument
from planner.program.torch_internals import own_tensors
from planner.program.weight_gradients import WeightGradients, separable_operators
from planner.program.widening import Arithmetic, unrounded

_Backward = Callable[[Sequence[Any]], dict[str, torch.Tensor | None]]
_WHOLE_GRADIENTS_BYTES = 2**26
"""Gradients of more than this in all are compared condensed."""


class ComputesOtherwise(CaptureError):
    """A program does not give what its model does."""


def _python_random_state() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def written_slots(trace: Trace) -> dict[StateSlot, tuple[str, ...]]:
    """The slots that a trace writes, each with the outputs that go there."""
    output = tree.unflatten(trace.output_shape, trace.outputs)
    changes = output.changes if isinstance(output, Effects) else {}
    return {target.key: value.tensors for target, value in changes.items() if target.kind == "state"}


def refuse_lasting_state(call: ModuleCall, trace: Trace, run: Callable[[], object]) -> None:
    """Run the forward's Python once more, and raise `WritesState` for the slots that it writes at every call.

    They are those that it writes again, and those to which the trace sends a number that only the data tells.
    """
    carried = call.carried()
    watch, before, traced = call.watch(), _python_random_state(), written_slots(trace)
    with watch.writes() as written:
        run()
    reads_data = {node.name for node in trace.nodes if base_name(node) in ("item", "_local_scalar_dense")}
    again = [s for s, old in written.items() if not (s in traced and type(old) is float and old == s.get())]
    again += [slot for slot, names in traced.items() if not reads_data.isdisjoint(trace.ancestors(names))]
    again = [slot for slot in again if slot not in carried]
    if changed := watch.changed_memory() or (again and again[0].label):
        where = f" ({call.reads.lines[name]})" if (name := changed.rpartition(".")[2]) in call.reads.lines else ""
        raise WritesState(
            f"The model's forward changes `{changed}` at every call{where}, but its Python code runs only when it "
            f"is captured. {STATE_REMEDY}",
            _to_keep(call, trace, watch, again, written),
        )
    if _python_random_state() != before:
        raise CaptureError(
            f"The forward of {type(call.model).__name__} draws from Python's or NumPy's `random`, and every call would "
            "repeat the first draw. Draw with `torch.rand`, or in the training loop."
        )


def _to_keep(
    call: ModuleCall, trace: Trace, watch: StateSnapshot, slots: Sequence[StateSlot], old: dict[StateSlot, Any]
) -> list[KeptSlot]:
    """How to keep the slots that can be kept. `old` has what the second run found in those that it wrote."""
    members = {id(table) for module in call.model.modules() for table in own_tensors(module)}
    grown = {
        id(s.holder) for s in old if isinstance(s.holder, deque) or (isinstance(s.holder, list) and old[s] is ABSENT)
    }
    labels = {slot.label for slot, _ in call.kept if slot.module is None}
    found: dict[StateSlot, KeptSlot] = {}
    for slot in slots:
        if id(slot.holder) in grown:
            if (parent := watch.slot_of(slot.holder)) is not None:
                found[parent] = KeptSlot(parent, "append")
        elif not _is_renewed(old.get(slot, slot.get()), slot.get()):
            continue
        elif slot.label in labels and (parent := watch.slot_of(slot.holder)) is not None:
            found[parent] = KeptSlot(parent, "read")  # The loop makes a new container for each call.
        elif id(slot.holder) not in members:
            found.setdefault(slot, KeptSlot(slot, "write" if slot.module else "read"))
        elif torch.is_tensor(slot.get()) and (kept := kept_buffer(call.model, slot.get(), trace.outside)):
            found[slot] = kept
    return list(found.values())


def _is_renewed(old: Any, new: Any) -> bool:
    """Whether two values differ in nothing but their tensors and numbers."""
    with contextlib.suppress(CaptureError):
        shapes = [tree.flatten(each, is_leaf=lambda leaf: type(leaf) in (bool, int, float))[1] for each in (old, new)]
        return shapes[0] == shapes[1]
    return False


class Checker:
    """Runs the model and its program on the first `rows` of a call. Each run leaves the model as it found it."""

    def __init__(
        self, call: ModuleCall, chain: Chain, symbols: dict[str, int], rows: int, device: torch.device
    ) -> None:
        self.call, self.chain, self.trace, self.rows, self.device = call, chain, chain.trace, rows, device
        self.program = chain.program([cut.position for cut in chain.cuts])
        self._nodes = [node for stage in self.program.stages for node in stage.graph.nodes]
        interface = self.program.interface
        self.symbols = interface.with_rows(symbols, rows)
        self.tensors = []
        for tensor, shape in zip(call.tensors, interface.shapes, strict=True):
            index = tuple(slice(rows if size in interface.batch_symbols else None) for size in shape)
            self.tensors.append(tensor.detach()[index].clone().requires_grad_(tensor.requires_grad))
        self.weights = call.weights
        self._condenses = size_bytes(w for w in self.weights.values() if w.requires_grad) > _WHOLE_GRADIENTS_BYTES
        self._arithmetic = Arithmetic(lowest_precision(self.trace))
        pre_post = PrePostGraph(self.program, self.trace.constants, device)
        self.values = pre_post.start(self.tensors, self.symbols, self.weights.__getitem__)
        """The values that the prologue gives, or None if these rows take other branches than the batch."""
        self._inputs = {f"input {index}": tensor for index, tensor in enumerate(self.tensors)}
        self._whole: dict[str, Any] | None = None

    def _observe(self, forward: Callable[[], Sequence[Any]], backward: _Backward | None = None) -> dict[str, Any]:
        """The outputs and buffers after `forward`, and the gradients that `backward` finds for those outputs."""
        with NoRandomness():
            outputs = forward()
            branches = self.trace.branches
            paths = [*tree.paths(self.trace.output_shape), *(f"{i}, {branches.lines[i]}" for i in branches.late)]
            if len(outputs) != len(paths):
                raise CaptureError(f"The model returns other outputs from one run to the next. {STATE_REMEDY}")
            outputs = list(map(self._comparable, self.trace.outputs, outputs))
            seen = {f"output `{path}`" if path else "output": out for path, out in zip(paths, outputs, strict=True)}
            if backward:
                seen |= {f"gradient of {name}": grad for name, grad in backward(outputs).items()}
        seen |= {f"buffer {name}": buffer.clone() for name, buffer in self._buffers().items()}
        dtypes = {f"dtype of the {name}": value.dtype for name, value in seen.items() if torch.is_tensor(value)}
        dtypes = {name: dtype for name, dtype in dtypes.items() if not name.startswith("dtype of the gradient")}
        return {name: unrounded(value) for name, value in seen.items()} | dtypes

    def _comparable(self, name: str, output: Any) -> Any:
        """A float that is computed may round. One that the trace has frozen, such as a time of day, must be equal."""
        if (node := self.trace.by_name.get(name)) is None:
            return output
        if base_name(node) == "scalar_tensor" and not node.reads and torch.is_tensor(output):
            return repr(output.item())
        return tree.as_tensor(output) if type(output) is float else output

    def _buffers(self) -> dict[str, torch.Tensor]:
        """The model's buffers, less those that the forward replaces, which are compared as outputs."""
        replaced = {id(slot.get()) for slot in written_slots(self.trace)}
        return {key: each for key, each in self.call.model.named_buffers() if id(each) not in replaced}

    def _eager(self, state: StateSnapshot) -> list[Any]:
        conditions: list[torch.Tensor] = []
        with steered(self.trace.branches, conditions):
            output = self.call.run(self.tensors, state, list(written_slots(self.trace)))
        leaves, shape = tree.flatten(output, numbers=True)
        for path, text in set(texts_in(self.trace.output_shape)) - set(texts_in(shape)):
            raise CaptureError(
                f"The model's forward makes a text{f' for `{path}`' * bool(path)} from a size or a tensor's value, "
                f"which would stay {text!r}. Keep the number itself, and format it in the training loop."
            )
        return [*leaves, *conditions]

    def _untouched_by_nodes(self) -> contextlib.AbstractContextManager[Any]:
        """A context for a run of the program. torch's own operators reach no Python state."""
        runs_python = any(node.function or node.package for node in self.trace.nodes)
        return untouched(self.call) if runs_python else untouched_tensors(self.call)

    def _run(self, program: Program, parts: Sequence[int], *, calls: int = 1) -> dict[str, Any]:
        """Run a program as the workers do, with their own backwards for products and convolutions. A second
        call runs whole."""
        assert self.values is not None
        collect_new()
        values, pre_post = dict(self.values), PrePostGraph(program, self.trace.constants, self.device)
        # Those backwards add to `.grad`, so they get other leaves than the user's.
        trainable = {
            key: weight.detach().requires_grad_() for key, weight in self.weights.items() if weight.requires_grad
        }
        weights = self.weights | trainable
        sums: dict[int, torch.Tensor] = {}

        def condense(leaf: torch.Tensor) -> None:
            assert leaf.grad is not None
            sums[id(leaf)], leaf.grad = condensed(leaf.grad) + sums.get(id(leaf), 0), None

        separable = [op for stage in program.stages for op in separable_operators(stage)]
        deferred = WeightGradients(separable, defers=True, hand_over=condense if self._condenses else None)

        def forward(parts: Sequence[int] = parts) -> list[Any]:
            return run_in_process(pre_post, weights, values, self.symbols, parts, deferred.operators(), interpreters)

        def backward(outputs: Sequence[Any]) -> dict[str, torch.Tensor | None]:
            deferred.begin_backward()
            found = probe_gradients(outputs, trainable | self._inputs, condense=self._condenses)
            deferred.settle()
            for key, leaf in trainable.items():
                if (apart := sums.get(id(leaf), leaf.grad)) is not None:
                    found[key] = apart if (rest := found[key]) is None else apart.add_(rest)
            return found

        with self._untouched_by_nodes(), self._arithmetic.run():
            interpreters = stage_interpreters(pre_post)
            widened = self._arithmetic.widens and pre_post.start(self.tensors, self.symbols, weights.__getitem__)
            values.update(widened or {})
            seen = self._observe(forward, backward)
            if calls == 2:
                second = self._observe(lambda: forward([self.rows]))
                seen |= {f"second {name}": value for name, value in second.items()}
        return seen

    def plain(self) -> dict[str, Any]:
        """What the model itself gives, by the ways that its libraries take on the script's GPU if those run here."""
        collect_new()
        if stands_for_a_gpu():
            try:
                with libraries_see_the_gpu():
                    return self._plain()
            except CaptureError:
                raise
            except Exception as error:  # A library has its own kernel for a GPU.
                seen = self._plain()
                refuse_unknown_kernel(error)
                return seen
        return self._plain()

    def _plain(self) -> dict[str, Any]:
        """What two calls of the model give. Frozen Python state shows only in the second."""

        def backward(outputs: Sequence[Any]) -> dict[str, torch.Tensor | None]:
            writes: Any = state.writes() if self.trace.recomputes else contextlib.nullcontext({})
            with writes as written:
                gradients = probe_gradients(outputs, leaves, condense=self._condenses)
            for slot in written:
                raise CaptureError(f"The model changes `{slot}` {RUNS_TWICE}")
            return gradients

        def again() -> None:  # A Function's backward is Python too, and may count or collect.
            with_backward = any(node.function for node in self.trace.nodes)
            if written_slots(self.trace).keys() - self.call.carried():  # The next call is captured anew.
                with NoRandomness(), steered(self.trace.branches, []):
                    outputs = tree.flatten(self.call.run(self.tensors))[0]
                    backward(outputs if with_backward else ())
                return
            second = self._observe(partial(self._eager, state), backward if with_backward else None)
            seen.update({f"second {name}": value for name, value in second.items() if not name.startswith("gradient")})

        leaves, executed, handed = self.weights | self._inputs, Instructions(), Handovers()
        recomputing = recomputed(leaves.values()) if self.trace.recomputes else contextlib.nullcontext()
        with untouched(self.call) as state, self._arithmetic.run(), recomputing:
            log = HandoverLog(handed, self.call.model, self.tensors)
            with self.call.reads.noting_functions(), noting_instructions(executed, log):
                seen = self._observe(partial(self._eager, state), backward)
            refuse_lasting_state(self.call, self.trace, again)
        if line := first_divergence(executed, self.trace.instructions) or handed.first_difference(self.trace.handovers):
            raise ComputesOtherwise(
                f"The code at {line} takes another way when it is traced than in a plain run, as after "
                "`type(x) is torch.Tensor`, `isinstance(size, int)`, or `mask is None` where transformers leaves out "
                "a mask that hides nothing. Write it so that both take the same way."
            )
        return seen

    def compare_with(self, plain: dict[str, Any]) -> None:
        """Raise `CaptureError` unless the program, cut everywhere, gives what the model did."""
        seen = self._run(self.program, [self.rows], calls=2)
        if (difference := first_difference(plain, seen, self._arithmetic.tolerance)) is not None:
            raise ComputesOtherwise(
                f"The captured model does not compute what {type(self.call.model).__name__} does: the {difference}. "
                "Look there for Python state that changes from call to call, or for code that behaves otherwise under "
                "`torch.export`, and move it out of the wrapped module."
            )
        if not any(map(normalises_over_batch, self._nodes)):
            self._whole = {name: value for name, value in seen.items() if not name.startswith("second ")}

    def agrees_when_split(self, plain: dict[str, Any], parts: Sequence[int]) -> bool:
        """Whether the program gives what the model did, in a first call on these micro-batches and a second on all.

        That answers `compare_with` and `compare_split` at once, with one backward less. False tells nothing.
        """
        if self.trace.statistics or any(node.function or normalises_over_batch(node) for node in self._nodes):
            return False
        try:
            return first_difference(plain, self._run(self.program, parts, calls=2), self._arithmetic.tolerance) is None
        except (RuntimeError, IndexError, ValueError):
            return False

    def compare_split(self, parts: Sequence[int]) -> None:
        """Raise `SamplesDepend` unless these micro-batches give what the whole sample does."""
        program = self._without_batch_norm()
        if self._whole is None:
            self._whole = self._run(program, [self.rows])
        try:
            seen = self._run(program, parts)
        except (RuntimeError, IndexError, ValueError) as error:
            raise SamplesDepend(f"{self._culprit(program, parts[0])} fails on a part of the batch ({error})") from None
        statistics = {f"buffer {self.trace.weights[name]}" for name in self.trace.statistics}
        expected = {name: value for name, value in self._whole.items() if name not in statistics}
        if (difference := first_difference(expected, seen, self._arithmetic.tolerance)) is not None:
            culprit = self._culprit(program, parts[0])
            raise SamplesDepend(f"{culprit} depends on the rest of the batch: on micro-batches, the {difference}")

    def _without_batch_norm(self) -> Program:
        """The program less BatchNorm, which is known to depend on the whole batch and could hide what else does."""

        def plain(node: Node) -> Node:
            if not normalises_over_batch(node):
                return node
            if named_arguments(node)["running_mean"] is None:
                return node.replace(op="aten.tanh.default", args=node.args[:1], kwargs={})
            return with_argument(node, "training", False)

        stages = [
            stage.model_copy(
                update={"graph": Graph(nodes=tuple(map(plain, stage.graph.nodes)), outputs=stage.graph.outputs)}
            )
            for stage in self.program.stages
        ]
        return self.program.model_copy(update={"stages": tuple(stages)})

    def _culprit(self, program: Program, rows: int) -> str:
        """The first node whose value for the first rows changes with the rest of the batch."""
        from_all, from_part = (self._every_value(program, parts) for parts in ([self.rows], [rows, self.rows - rows]))
        for name, whole in from_all.items():
            part: Any = from_part.get(name)
            if part is None and whole is not None:
                return self.trace.place(name)
            if torch.is_tensor(whole) and part.shape != whole.shape and self.trace.values[name].floating:
                leading = whole[tuple(slice(size) for size in part.shape)] if part.dim() == whole.dim() else whole
                if first_difference({"": leading}, {"": part}, self._arithmetic.tolerance):
                    return self.trace.place(name)
        updates = [writer for name in self.trace.weights for writer in self.trace.writers(name)]
        return self.trace.place(updates[0]) if updates else "the model"

    def _every_value(self, program: Program, parts: Sequence[int]) -> dict[str, Any]:
        assert self.values is not None
        batch = Batch(program, self.values, self.symbols, parts)
        known = {**self.trace.constants, **{name: self.weights[key] for name, key in self.trace.weights.items()}}
        known |= {name: batch.feed(name, 0) for stage in program.stages for name in stage.feeds}
        made: dict[str, Any] = {}
        with self._untouched_by_nodes(), torch.no_grad(), self._arithmetic.run(), NoRandomness():
            for node in (node for stage in program.stages for node in stage.graph.nodes if node.name not in made):
                try:
                    made |= Interpreter(Graph(nodes=(node,), outputs=(node.name,)), self.device).run(known | made)
                except (RuntimeError, IndexError, ValueError):
                    break
            return {name: unrounded(value) for name, value in made.items()}
