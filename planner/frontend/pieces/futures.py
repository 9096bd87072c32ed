"""The futures of the activations and gradients that pass between pieces."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from planner.driver.entries import Made, PieceOperator
from planner.frontend.job import JobState
from planner.frontend.moves import BatchMover
from planner.frontend.tensors.future import Future, FutureTensor, ordinary, remote_future
from planner.frontend.tensors.host_backed import show, shown_device
from planner.program.torch_internals import handled, unhandled

_CPU = torch.device("cpu")
_POINTWISE = frozenset(
    {"add", "sub", "mul", "div", "neg", "clone", "tanh", "sigmoid", "relu", "gelu", "silu"}
    | {"tanh_backward", "sigmoid_backward", "threshold_backward", "gelu_backward", "silu_backward"}
)
"""What joins pieces, such as a residual sum, and autograd's sums of gradients. No value makes one of these raise."""


class _PieceFuture(Future):
    """Keeps a value on its workers, until it is read or dropped."""

    def __init__(self, owner: PieceFutures, made: Made) -> None:
        queue = owner.job.driver.pieces
        super().__init__(owner.job.tape, lambda: queue.read(made).contiguous())
        self.owner, self.made, self.is_cached = owner, made, False
        weakref.finalize(self.compute, queue.release, made.step, made.name).atexit = False
        assert self.compute is not None
        self._read = owner.job.driver.witness.reader(f"{made.step} {made.name} {list(made.shape)}", self.compute)

    def _for_the_script(self, compute: Callable[[], Any]) -> Any:
        value, self._read = self._read(), lambda: None  # The workers keep the value for as long as `compute` lives.
        return value

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        with self.tape.lock:
            return self.owner.apply(func, args, kwargs)


class PieceFutures:
    """The values that one job's pieces have left on its workers."""

    def __init__(self, job: JobState, room_bytes: Callable[[], float]) -> None:
        """`room_bytes` gives the memory that the plan leaves free on its fullest device."""
        self.job, self._room_bytes = job, room_bytes
        self._futures: weakref.WeakSet[_PieceFuture] = weakref.WeakSet()

    def tensor(self, made: Made, *, is_cached: bool = False) -> Tensor:
        """A future tensor for a value. One that `is_cached` is for later calls, not for the script."""
        self._futures.add(future := _PieceFuture(self, made))
        future.is_cached = is_cached
        return FutureTensor.of(torch.empty(made.shape, dtype=made.dtype, device="meta"), future, _CPU)

    def made(self, tensor: Any) -> Made | None:
        """The value that a tensor stands for, if a step can take it where it is."""
        future = remote_future(tensor)
        if isinstance(future, _PieceFuture) and future.owner is self and self.job.driver.pieces.is_usable(future.made):
            return future.made
        return None

    def given(self, value: Any) -> Any:
        """A value as the input of a step. It is copied, since the script may refill it before the step runs again."""
        if not torch.is_tensor(value):
            return [value]
        return self.made(value) or ordinary(value).detach().to_dense().clone()

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Have the workers apply an operator, if it is pointwise and they have room. Else it runs here."""
        tensors = [each for each in args if isinstance(each, Tensor)]
        shape = tuple(next(each for each in tensors if remote_future(each)).shape)
        options = {name: value for name, value in kwargs.items() if value is not None}
        if not (
            func.overloadpacket.__name__ in _POINTWISE
            and all(type(value) in (int, float, bool, str) for value in options.values())
            and all(isinstance(each, (Tensor, int, float)) for each in args)
            and all(each.is_floating_point() and each.layout == torch.strided for each in tensors)
            and all(each.shape == shape or not (each.dim() or remote_future(each)) for each in tensors)
            and all((type(each) is Tensor and each.is_cpu) or isinstance(each, FutureTensor) for each in tensors)
            and any(map(self.made, tensors))
        ):
            return None
        blanks = (
            torch.empty([0] * bool(a.dim()), dtype=a.dtype, device=_CPU) if torch.is_tensor(a) else a for a in args
        )
        queue, dtype = self.job.driver.pieces, func(*blanks, **options).dtype
        made = Made(next(queue.numbers), str(func), shape, dtype)
        if self.job.driver.witness.choice(
            "full", lambda: queue.operator_bytes() + made.nbytes > self._room_bytes() / 2
        ):
            return None
        with torch.inference_mode(False), torch.no_grad(), handled():
            inputs = {str(at): self.given(each) if torch.is_tensor(each) else each for at, each in enumerate(args)}
            origin = queue.add(PieceOperator(made.step, inputs, made.name, options, shape, dtype), [made])
            result = self.tensor(made)
            queue.start(origin)
        return result

    def fetch(self, leaves: list[Any], most_bytes: float) -> None:
        """Read the tensors among a call's outputs, up to so many bytes."""
        for future in (remote_future(leaf) for leaf in leaves):
            if isinstance(future, _PieceFuture) and not future.is_cached and future.made.nbytes <= most_bytes:
                most_bytes -= future.made.nbytes
                future.get()

    def make_room(self, planned_bytes: float) -> None:
        """Read what the script holds of earlier calls, if that has outgrown the free memory and the planned."""
        driver = self.job.driver
        if driver.witness.choice("read", lambda: driver.pieces.wanted_bytes() > planned_bytes + self._room_bytes() / 2):
            for future in sorted(self._futures, key=lambda each: (each.made.step, each.made.name)):
                if driver.pieces.is_usable(future.made):
                    future.get()


class PieceMover(BatchMover):
    """Moves the tensors of a piece's call, but leaves those on the workers where they are."""

    def __init__(self, module: nn.Module, futures: PieceFutures) -> None:
        super().__init__(module)
        self._futures = futures

    def inward(self, tensor: Tensor) -> Tensor:
        if not self._futures.made(tensor):
            return super().inward(tensor)
        self._home = None
        if (device := shown_device(tensor)) is None:
            return tensor
        self._origin = self._origin or device
        with unhandled():
            return tensor.view_as(tensor)

    def outward(self, value: Any) -> Any:
        if (device := self._origin or self._home) is not None and self._futures.made(value):
            return show(value, device)
        return super().outward(value)
