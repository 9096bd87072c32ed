"""Takes the place of each Function's `apply` during an export, and leaves marks in the graph around its work."""

from __future__ import annotations

import dis
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from planner.capture.functions.outputs import SignatureInference, is_importable
from planner.capture.source import user_line
from planner.errors import CaptureError
from planner.program.functions import size_of
from planner.program.graph import Named
from planner.program.known_libraries import is_installed
from planner.program.tagged import torch_value
from planner.program.torch_internals import inside

ENTER, LEAVE = "planner.enter.default", "planner.leave.default"


@torch.library.custom_op("planner::enter", mutates_args=())
def _enter(tensor: Tensor, call: int) -> Tensor:
    """Stands for an argument of a Function, or for the gradient of an output."""
    return tensor.clone()


@torch.library.custom_op("planner::leave", mutates_args=())
def _leave(
    entered: list[Tensor], sizes: list[int], outputs: list[Tensor], kept: list[Tensor], call: int
) -> list[Tensor]:
    """Stands for the outputs of a Function. It reads all that was traced, so that export drops none of it."""
    return [output.clone() for output in outputs]


_enter.register_fake(lambda tensor, call: torch.empty_like(tensor))
_leave.register_fake(lambda entered, sizes, outputs, kept, call: [torch.empty_like(output) for output in outputs])


@dataclass
class FunctionCall:
    """One call of a Function, as far as the graph does not tell of it."""

    cls: Any
    line: str
    named: Named | None = None
    """How a worker calls the Function by name, or None where it was traced."""
    dirty: dict[int, int] = field(default_factory=dict)
    """From outputs to the tensor arguments that they are, changed in place."""
    views: dict[int, int] = field(default_factory=dict)
    """From outputs of a named Function to the tensor arguments whose memory they share."""
    with_gradient: list[int] = field(default_factory=list)
    """The tensor arguments for which a traced backward gave a gradient."""

    def refusal(self, reason: str) -> CaptureError:
        """An error that names the Function and the user's line."""
        return CaptureError(f"The autograd Function {self.cls.__qualname__}, called at {self.line}\n{reason}")


class CallByName(Exception):
    """A Function of the user's could not be traced, but workers may be able to import it."""


class _Context:
    """The `ctx` of a Function that is traced."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(torch.is_tensor(arg) and arg.requires_grad for arg in args)
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self.dirty_tensors: tuple[Tensor, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()
        self.materializes_grads = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def save_for_forward(self, *_: Tensor) -> None:
        """Forward-mode differentiation never runs here."""

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materializes_grads = value


def _is_tensor(arg: Any) -> bool:
    return torch.is_tensor(arg) and not inside(arg)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _position(tensor: Tensor, among: Sequence[Tensor]) -> int | None:
    return next((position for position, other in enumerate(among) if other is tensor), None)


def _without_zeros(ctx: _Context, outputs: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
    """What a backward gets that has asked for None in the place of the gradient of an output that is not used."""
    passing = [
        torch.is_tensor(output) and output.is_floating_point() and _position(output, ctx.non_differentiable) is None
        for output in outputs
    ]
    if sum(passing) > 1:
        raise ValueError("after `set_materialize_grads(False)`, its backward depends on which outputs are used.")
    return [gradient if passes else None for gradient, passes in zip(gradients, passing, strict=True)]


def _loops(cls: Any) -> bool:
    """Whether the forward has a loop. That is mostly there to save memory, which a plan for its trace would not see."""
    return any(step.opname == "FOR_ITER" for step in dis.get_instructions(inspect.unwrap(cls.forward)))


def _free_sizes(tensors: Sequence[Tensor]) -> int:
    return sum(isinstance(n, torch.SymInt) and not n.node.expr.is_number for t in tensors for n in t.shape)


class Interceptor:
    """Fills `calls`. A library's Functions that train or loop, and those in `by_name`, are called by name."""

    def __init__(self, calls: list[FunctionCall], by_name: Collection[type], learner: SignatureInference) -> None:
        self._calls, self._by_name, self._learner = calls, by_name, learner
        self.tracing: FunctionCall | None = None
        """The Function whose own code is running."""

    def __call__(self, cls: Any, args: tuple[Any, ...], plain: Callable[[], Any]) -> Any:
        """Do what `cls.apply(*args)` would. `plain` is torch's own way, which export sees through."""
        tensors = list(filter(_is_tensor, args))
        if not tensors or cls.__module__.startswith(("torch.", "planner.")) or "GeneratedBackwardFor" in cls.__name__:
            return plain()
        call = FunctionCall(cls, user_line(traceback.extract_stack(sys._getframe(1), 32)))
        # No worker could make a quantized wrapper, but the operators on the tensors inside it can be traced.
        importable = is_importable(cls) and not any(torch.is_tensor(arg) and inside(arg) for arg in args)
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if importable and (cls in self._by_name or (is_installed(cls.__module__) and (trains or _loops(cls)))):
            return self._named(call, args)
        outer, free = self.tracing, _free_sizes(tensors)
        try:
            self.tracing = call if trains or importable else outer
            result = self._traced(call, args, tensors) if trains else plain()
        except CallByName:
            raise
        except Exception as error:
            if importable:
                raise CallByName(cls) from None
            place = user_line(traceback.extract_tb(error.__traceback__))
            cause = (str(error).strip().splitlines() or [""])[0][:300]
            raise call.refusal(
                f"cannot be traced, at {place}\n{type(error).__name__}: {cause} Define the class at the top of a "
                "module that the workers can import, and they will call it as it is."
            ) from error
        finally:
            self.tracing = outer
        if importable and _free_sizes(tensors) < free:  # It loops over a size, say.
            raise CallByName(cls)
        return result

    def _begin(self, call: FunctionCall, tensors: Sequence[Tensor]) -> tuple[int, list[Tensor]]:
        self._calls.append(call)
        return len(self._calls) - 1, [_enter(tensor, len(self._calls) - 1) for tensor in tensors]

    def _named(self, call: FunctionCall, args: tuple[Any, ...]) -> Any:
        try:
            tensors, sizes, learnt = self._learner.learn(call.cls, args)
        except CaptureError as error:
            raise call.refusal(str(error)) from error.__cause__
        call.named, call.dirty, call.views = learnt.named, learnt.dirty, learnt.views
        number, entered = self._begin(call, tensors)
        outputs = [
            output
            and torch.empty(
                [size_of(size, [*tensors, *sizes]) for size in output.shape],
                dtype=torch_value("dtype", output.dtype),
                device=tensors[0].device,
            )
            for output in learnt.named.outputs
        ]
        left = _leave(entered, sizes, [output for output in outputs if output is not None], [], number)
        return self._result(
            call, tensors, left, learnt.differentiable, tuple(outputs) if learnt.is_tuple else outputs[0]
        )

    def _traced(self, call: FunctionCall, args: tuple[Any, ...], tensors: list[Tensor]) -> Any:
        cls, (number, entered) = call.cls, self._begin(call, tensors)
        each = iter(entered)
        inner = tuple(next(each) if _is_tensor(arg) else arg for arg in args)
        ctx = _Context(args)
        with torch.no_grad():
            if cls.setup_context is torch.autograd.Function.setup_context:
                result = cls.forward(ctx, *inner)
            else:
                cls.setup_context(ctx, inner, result := cls.forward(*inner))
            outputs = [output for output in _as_tuple(result) if torch.is_tensor(output)]
            seeds = [_enter(output, number) for output in outputs]
            each = iter(seeds)
            incoming = [next(each) if torch.is_tensor(output) else None for output in _as_tuple(result)]
            if not ctx.materializes_grads:
                incoming = _without_zeros(ctx, _as_tuple(result), incoming)
            backward = cls.vjp if inspect.getattr_static(cls, "vjp") is not _NO_VJP else cls.backward
            if torch.is_autocast_enabled(kind := tensors[0].device.type):  # A loop's backward is outside of it.
                backward = torch.autocast(kind, enabled=False)(backward)
            found = _as_tuple(backward(ctx, *incoming))
        if len(found) < len(args):
            raise ValueError(f"its backward returns {len(found)} gradients for {len(args)} arguments.")
        found = tuple(gradient for gradient, arg in zip(found, args, strict=False) if _is_tensor(arg))
        call.with_gradient = [i for i, tensor in enumerate(tensors) if tensor.requires_grad and found[i] is not None]
        for position, output in enumerate(outputs):
            if _position(output, ctx.dirty_tensors) is not None and (at := _position(output, entered)) is not None:
                call.dirty[position] = at
        left = _leave(entered, [], outputs, [*(found[i] for i in call.with_gradient), *seeds], number)
        differentiable = [_position(output, ctx.non_differentiable) is None for output in outputs]
        return self._result(call, tensors, left, differentiable, result)

    @staticmethod
    def _result(
        call: FunctionCall, tensors: Sequence[Tensor], left: Sequence[Tensor], differentiable: Sequence[bool], like: Any
    ) -> Any:
        """What `apply` returns. A node changes a copy of a dirty argument, which is then written to the argument."""
        outputs = [output if passes else output.detach() for output, passes in zip(left, differentiable, strict=True)]
        each = (tensors[call.dirty[i]].copy_(output) if i in call.dirty else output for i, output in enumerate(outputs))
        result = tuple(next(each) if torch.is_tensor(item) else item for item in _as_tuple(like))
        return result if isinstance(like, tuple) else result[0]


_NO_VJP = inspect.getattr_static(torch.autograd.Function, "vjp")
