"""Watches a forward while it is exported, for what export would stop at or drop in silence."""

from __future__ import annotations

import inspect
import itertools
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.overrides import TorchFunctionMode

from planner.capture import tree
from planner.capture.functions.intercept import FunctionCall, Interceptor
from planner.capture.handovers import Handovers
from planner.capture.instructions import Instructions
from planner.capture.on_host import accessor_of
from planner.capture.source import LIBRARIES, current_line, user_line
from planner.errors import CaptureError
from planner.program import torch_internals

CHOOSE = "Decide in the training loop and pass plain arguments, or choose with `torch.where`."
_MAX_BRANCHES, _MAX_REPEATS = 2000, 128
_HOOK_SETTERS = ("register_hook", "retain_grad", "register_post_accumulate_grad_hook")
_TRACERS = ("torch._", "torch.fx.", "torch.export.", "planner.")
_OWN_OPERATOR = (
    "Write that step with torch's operators (`x + (f(x) - x).detach()` passes a gradient straight through), or as a "
    "custom `autograd.Function`."
)


@dataclass
class Exported:
    """What `torch.export` made of a call, and what was seen as it ran."""

    program: Any = None
    output_shape: tree.TreeSpec = field(default_factory=lambda: tree.TreeSpec(None))
    branches: list[tuple[bool, str]] = field(default_factory=list)
    """The answer given to each `if` on a tensor, and its line. Those tensors are the program's last outputs."""
    outside: dict[int, torch.Tensor] = field(default_factory=dict)
    """The real tensors that the forward used."""
    functions: list[FunctionCall] = field(default_factory=list)
    inner: dict[str, str] = field(default_factory=dict)
    """From export's names for the tensors inside quantized parameters to their keys."""
    numbers_read: dict[str, str] = field(default_factory=dict)
    """The symbol of each number that Python has read and that only the data tells, with the line."""
    divides_sizes: bool = False
    """The forward has called `torch.div` on sizes, which makes a tensor of them."""
    keeps_sizes: bool = True
    """Such a call gives a size instead."""
    floats: list[float] = field(default_factory=list)
    """The placeholders of `FloatArguments`. Their tensors are the program's very last outputs."""
    recomputes: bool = False
    """The forward has used reentrant checkpointing."""
    draws_anew: bool = False
    """It has asked that not to restore the random state."""
    instructions: Instructions = field(default_factory=dict)
    handovers: Handovers = field(default_factory=Handovers)


class TangledImage(BaseException):
    """Sizes that follow from an image's have grown too involved to stay free. No forward is to catch this."""


def image_dims(tensor: torch.Tensor) -> range:
    """The dimensions of an input that may be the sides of an image or a volume."""
    return range(2, tensor.dim()) if tensor.dim() >= 4 and tensor.is_floating_point() else range(0)


def tested_by(name: str, args: Sequence[Any]) -> torch.Tensor | None:
    """The tensor whose truth a torch function of this name gives to Python."""
    if name == "equal" and args[0].shape == args[1].shape:
        return (args[0] == args[1]).all()
    if name == "item" and args[0].dtype == torch.bool and not _called_by_torch():
        return args[0]
    return args[0] if name in ("__bool__", "is_nonzero") else None


def _called_by_torch() -> bool:
    """Whether the torch function that is being handled was called by torch itself, as its assertions do."""
    return _calling_module().partition(".")[0] == "torch"


def _calling_module() -> str:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    outer = itertools.dropwhile(lambda frame: frame.f_code.co_name != "__torch_function__", frames)
    caller = next(frame for frame in outer if not frame.f_code.co_name.strip("_").endswith("torch_function"))
    return caller.f_globals.get("__name__", "")


def _divides_sizes(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this is `torch.div(length, 4, rounding_mode="trunc")`, an old way to write `length // 4`."""
    rounds = name == "floor_divide" or (name in ("div", "divide") and kwargs.get("rounding_mode") is not None)
    whole = rounds and len(args) == 2 and all(isinstance(arg, (int, torch.SymInt)) for arg in args)
    return whole and bool(args[0] >= 0) and bool(args[1] > 0)


class Observer(TorchFunctionMode):
    """Answers each `if` on a tensor from a list, and notices tensor hooks."""

    def __init__(
        self, answers: Sequence[bool], exported: Exported, functions: Interceptor, tensors: Sequence[torch.Tensor]
    ) -> None:
        super().__init__()
        sides: list[Any] = [tensor.shape[dim] for tensor in tensors for dim in image_dims(tensor)]
        self._sides = {
            symbol for size in sides if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols
        }
        self.answers, self.exported, self.functions = answers, exported, functions
        self.tested: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        for tensor in map(torch_internals.unbatched, filter(torch.is_tensor, torch_internals.leaves((args, kwargs)))):
            if not (torch_internals.is_fake(tensor) or torch_internals.inside(tensor)):
                self._note_outside(tensor, name)
        if (kwargs or {}).get("generator") is not None:
            refuse_seeding()
        if self.functions.tracing and func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            raise ValueError("it runs a backward of its own.")
        if name in _HOOK_SETTERS:
            line = user_line(traceback.extract_stack())
            raise CaptureError(f"`{name}` at {line} cannot run on a worker. {_OWN_OPERATOR}")
        if (condition := tested_by(name, args)) is not None and getattr(condition, "constant", None) is None:
            if self.functions.tracing:
                raise ValueError("it branches on a tensor's value.")
            return self._answer(condition)
        if name == torch_internals.ALL_TRUE:
            return args[0].all()
        if _divides_sizes(name, args, kwargs or {}):
            self.exported.divides_sizes = True
            if self.exported.keeps_sizes:
                return args[0] // args[1]
        if accessor_of(func) == "grad" and not _calling_module().startswith(_TRACERS):
            raise CaptureError(f"The code at {current_line()} uses a `.grad`, which a worker's forward cannot see.")
        if accessor_of(func) == "data":
            if name == "__set__":
                raise CaptureError(
                    f"The code at {user_line(traceback.extract_stack())} assigns to `.data`, which a worker would not "
                    "repeat. Change a parameter in the training loop, in place under `torch.no_grad()`; change a "
                    "buffer with `copy_`; or compute with the new value without storing it."
                )
            return args[0].detach()
        result = func(*args, **(kwargs or {}))
        if name in ("item", "tolist") and not self.functions.tracing and not _called_by_torch():
            self._note_numbers(torch_internals.leaves(result))
        if self._sides and isinstance(result, torch.Tensor) and any(map(self._is_tangled, result.shape)):
            raise TangledImage
        return result

    def _note_numbers(self, numbers: Sequence[Any]) -> None:
        """A library's whole numbers are sizes, which it may well not need."""
        kinds = torch.SymFloat if (line := current_line()).startswith(LIBRARIES) else (torch.SymFloat, torch.SymInt)
        self.exported.numbers_read |= {str(number): line for number in numbers if isinstance(number, kinds)}

    def _is_tangled(self, size: int | torch.SymInt) -> bool:
        """Whether a size has remainders of an image's sides, or is divided by a quotient of them, as windows make.

        Each further level of such a model multiplies the time that export takes, to minutes for Swin.
        """
        if not isinstance(size, torch.SymInt):
            return False
        terms = [(type(term).__name__, term) for term in sympy.preorder_traversal(size.node.expr)]
        remainders = [term for kind, term in terms if kind.endswith("Mod")]
        divisors = [term.args[1] for kind, term in terms if kind == "FloorDiv" and term.args[1].has(type(term))]
        return any(term.free_symbols & self._sides for term in (*remainders, *divisors))

    def _answer(self, condition: torch.Tensor) -> bool:
        """Past the list, guess as before on that line: each layer has the same checks. A loop must end, though."""
        index, line = len(self.tested), user_line(traceback.extract_stack())
        if index > _MAX_BRANCHES:
            raise CaptureError(f"The model branches on tensors over {_MAX_BRANCHES} times, last at {line}. {CHOOSE}")
        earlier = [answer for answer, own in self.exported.branches if own == line]
        guess = bool(earlier) and earlier[-1] != (len(earlier) % _MAX_REPEATS == 0)
        answer = self.answers[index] if index < len(self.answers) else guess
        self.tested.append(condition.clone())
        self.exported.branches.append((answer, line))
        return answer

    def _note_outside(self, tensor: torch.Tensor, use: str) -> None:
        self.exported.outside[id(tensor)] = tensor
        if tensor.requires_grad and torch.is_grad_enabled() and use not in ("__get__", "detach", "size", "dim"):
            raise CaptureError(
                f"The code at {user_line(traceback.extract_stack())} uses a tensor that needs a gradient, and that is "
                "neither a parameter of the wrapped model nor an argument. Make its module part of the model, call it "
                "outside, or freeze it."
            )


def refuse_seeding(*_: object, **__: object) -> None:
    raise CaptureError(
        f"The code at {user_line(traceback.extract_stack())} draws from a seed or a generator of its own, which a "
        "worker cannot. Draw those values once into a buffer, or in the training loop."
    )
