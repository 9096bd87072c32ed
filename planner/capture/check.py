"""Compares a captured program with the plain model on a few rows, with randomness taken out."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from planner.capture import tree
from planner.capture.branches import steered
from planner.capture.call import ModuleCall, untouched, weights_of
from planner.capture.cuts import Chain
from planner.capture.divide import SamplesDepend, lowest_precision
from planner.capture.effects import KeepsTensors, renewed_by
from planner.capture.memory import size_bytes
from planner.capture.source import assignments
from planner.errors import CaptureError
from planner.program.batch import Batch, PrePostGraph, run_in_process
from planner.program.compare import NoRandomness, condensed, first_difference, probe_gradients
from planner.program.graph import Graph, Node
from planner.program.interpret import Interpreter
from planner.program.model import Program
from planner.program.operators import named_arguments, normalises_over_batch, with_argument
from planner.program.weight_gradients import WeightGradients, separable_operators

_Backward = Callable[[Sequence[Any]], dict[str, torch.Tensor | None]]
_WHOLE_GRADIENTS_BYTES = 2**26
"""Gradients of more than this in all are compared condensed."""
_STATE_REMEDY = "Compute it in the training loop and pass it to the model as a tensor, or return it as an output."


def _python_random_state() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2:]


def refuse_lasting_state(call: ModuleCall, run: Callable[[], object]) -> None:
    """Run the forward's Python once more. A cache that an earlier run filled is harmless; a counter is not."""
    watch, before = call.watch(), _python_random_state()
    with assignments() as lines:
        run()
    if (changed := watch.change()) is not None:
        where = f" ({lines[name]})" if (name := changed.rpartition(".")[2]) in lines else ""
        raise KeepsTensors(
            f"The model's forward changes `{changed}` at every call{where}, but its Python code runs only when it "
            f"is captured. {_STATE_REMEDY}",
            renewed_by(run, call.model),
        )
    if _python_random_state() != before:
        raise CaptureError(
            f"The forward of {type(call.model).__name__} draws from Python's or NumPy's `random`, and every call would "
            "repeat the first draw. Draw with `torch.rand`, or in the training loop."
        )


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
        self.weights = weights_of(call.model)
        self._condenses = size_bytes(w for w in self.weights.values() if w.requires_grad) > _WHOLE_GRADIENTS_BYTES
        self.precision = lowest_precision(self.trace)
        pre_post = PrePostGraph(self.program, self.trace.constants, device)
        self.values = pre_post.start(self.tensors, self.symbols, self.weights.__getitem__)
        """None if these rows take other branches than the batch."""
        self._inputs = {f"input {index}": tensor for index, tensor in enumerate(self.tensors)}
        self._whole: dict[str, Any] | None = None

    def _observe(self, forward: Callable[[], Sequence[Any]], backward: _Backward | None = None) -> dict[str, Any]:
        """The outputs and buffers after `forward`, and the gradients that `backward` finds for those outputs."""
        with NoRandomness():
            outputs = forward()
            branches = self.trace.branches
            paths = [*tree.paths(self.trace.output_shape), *(f"{i}, {branches.lines[i]}" for i in branches.late)]
            if len(outputs) != len(paths):
                raise CaptureError(f"The model returns other outputs from one run to the next. {_STATE_REMEDY}")
            seen = {f"output `{path}`" if path else "output": out for path, out in zip(paths, outputs, strict=True)}
            if backward:
                seen |= {f"gradient of {name}": grad for name, grad in backward(outputs).items()}
        seen |= {f"buffer {name}": buffer.clone() for name, buffer in self.call.model.named_buffers()}
        return {name: value.detach() if torch.is_tensor(value) else value for name, value in seen.items()}

    def _eager(self) -> list[Any]:
        conditions: list[torch.Tensor] = []
        with steered(self.trace.branches, conditions):
            output = self.call.run(self.tensors)
        return [*tree.flatten(output, numbers=True)[0], *conditions]

    def _run(self, program: Program, parts: Sequence[int], *, calls: int = 1) -> dict[str, Any]:
        """Run a program as the workers do, with their own backwards for products and convolutions. A second
        call runs whole."""
        assert self.values is not None
        values, pre_post = self.values, PrePostGraph(program, self.trace.constants, self.device)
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
            return run_in_process(pre_post, weights, values, self.symbols, parts, deferred.operators())

        def backward(outputs: Sequence[Any]) -> dict[str, torch.Tensor | None]:
            deferred.begin_backward()
            found = probe_gradients(outputs, trainable | self._inputs, condense=self._condenses)
            deferred.settle()
            for key, leaf in trainable.items():
                if (apart := sums.get(id(leaf), leaf.grad)) is not None:
                    found[key] = apart if (rest := found[key]) is None else apart.add_(rest)
            return found

        with untouched(self.call):
            seen = self._observe(forward, backward)
            if calls == 2:
                second = self._observe(lambda: forward([self.rows]))
                seen |= {f"second {name}": value for name, value in second.items()}
        return seen

    def plain(self) -> dict[str, Any]:
        """What two calls of the model itself give. Frozen Python state shows only in the second."""

        def backward(outputs: Sequence[Any]) -> dict[str, torch.Tensor | None]:
            return probe_gradients(outputs, self.weights | self._inputs, condense=self._condenses)

        def again() -> None:  # A Function's backward is Python too, and may count or collect.
            second = self._observe(self._eager, backward if any(node.function for node in self.trace.nodes) else None)
            seen.update({f"second {name}": value for name, value in second.items() if not name.startswith("gradient")})

        with untouched(self.call):
            seen = self._observe(self._eager, backward)
            refuse_lasting_state(self.call, again)
        return seen

    def compare_with(self, plain: dict[str, Any]) -> None:
        """Raise `CaptureError` unless the program, cut everywhere, gives what the model did."""
        seen = self._run(self.program, [self.rows], calls=2)
        if (difference := first_difference(plain, seen, self.precision)) is not None:
            raise CaptureError(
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
            return first_difference(plain, self._run(self.program, parts, calls=2), self.precision) is None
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
        if (difference := first_difference(expected, seen, self.precision)) is not None:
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
                if first_difference({"": leading}, {"": part}, self.precision):
                    return self.trace.place(name)
        updates = [writer for name in self.trace.weights for writer in self.trace.writers(name)]
        return self.trace.place(updates[0]) if updates else "the model"

    def _every_value(self, program: Program, parts: Sequence[int]) -> dict[str, Any]:
        assert self.values is not None
        batch = Batch(program, self.values, self.symbols, parts)
        known = {**self.trace.constants, **{name: self.weights[key] for name, key in self.trace.weights.items()}}
        known |= {name: batch.feed(name, 0) for stage in program.stages for name in stage.feeds}
        made: dict[str, Any] = {}
        with untouched(self.call), torch.no_grad(), NoRandomness():
            for node in (node for stage in program.stages for node in stage.graph.nodes if node.name not in made):
                try:
                    made |= Interpreter(Graph(nodes=(node,), outputs=(node.name,)), self.device).run(known | made)
                except (RuntimeError, IndexError, ValueError):
                    break
        return made
