"""Tells whether two runs computed the same, up to rounding."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from planner.compat import zip_strict
from planner.program.nested import map_tensors
from planner.program.torch_internals import TorchDispatchMode, schema

PERIOD = 65521
_PIECE_ELEMENTS = 2**17
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-3, torch.float16: 5e-2}
_COARSEST_TOLERANCE = 0.15
_LEAST_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 2e-2}
ROUNDING_FACTOR = 4
"""Two runs in half precision may be so many times further apart than one of them is from a run in float32."""
_PRODUCTS = frozenset({"mm", "addmm", "addmm_", "bmm", "baddbmm", "convolution", "convolution_backward"})
_MOST_WIDENED_BYTES = 2**27
_NOISE_FLOOR = 1e-2
"""A gradient that is zero in theory is rounding noise in practice, so each is allowed this share of the largest."""


def pattern(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Values in (-1, 1) without structure, which every torch version and device makes alike."""
    count = torch.Size(shape).numel()
    steps = torch.arange(1, min(count, PERIOD) + 1, dtype=torch.int64).mul_(2654435761).remainder_(PERIOD)
    period = steps.mul_(steps).remainder_(PERIOD).float().div_(32761).sub_(1).to(like)
    return period.repeat(-(-count // PERIOD))[:count].reshape(tuple(shape))


def _product(func: Any, args: Sequence[Any]) -> Any:
    """Most CPUs take ten times as long in half precision, where they too sum in float32 and round once."""
    kinds = {(value.dtype, value.device.type) for value in args if torch.is_tensor(value)}
    large = any(value.numel() * value.element_size() > _MOST_WIDENED_BYTES for value in args if torch.is_tensor(value))
    if large or kinds not in ({(torch.float16, "cpu")}, {(torch.bfloat16, "cpu")}):
        return func(*args)
    [(dtype, _)] = kinds
    wide = func(*map_tensors(torch.Tensor.float, args))
    if func is torch.ops.aten.addmm_.default:
        return args[0].copy_(wide)
    return map_tensors(lambda result: result.to(dtype), wide)


class NoRandomness(TorchDispatchMode):
    """Random operators give values that depend on no seed and on no sample's place in the batch."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket.__name__ in _PRODUCTS and func.namespace == "aten" and not kwargs:
            return _product(func, args)
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__.rstrip("_")
        names = [argument.name for argument in schema(func).arguments]
        if name == "native_dropout":
            return args[0] * (1 / (1 - args[1]) if args[1] < 1 else 0), torch.ones_like(args[0], dtype=torch.bool)
        for switch, off in (("dropout_p", 0.0), ("dropout", 0.0), ("training", False)):
            if switch in names:
                args = tuple(off if key == switch else value for key, value in zip(names, args))
                return func(*args, **{key: off if key == switch else value for key, value in kwargs.items()})
        drawn = func(*args, **kwargs)
        if name == "randperm":
            return drawn.copy_(torch.arange(len(drawn) - 1, -1, -1))
        if not torch.is_tensor(drawn):
            return drawn
        if name in ("normal", "poisson") and func.overloadpacket.__name__ == name and torch.is_tensor(args[0]):
            return drawn.copy_(args[0])
        if name.startswith("randint"):
            return drawn.fill_(args[names.index("high")] - 1)
        if func in (
            torch.ops.aten.uniform_.default,
            torch.ops.aten.normal_.default,
        ):  # Their arguments may be computed.
            given = {argument.name: argument.default_value for argument in schema(func).arguments}
            given.update({**dict(zip(names, args)), **kwargs})
            start, end = given[names[1]], given[names[2]]
            return drawn.fill_(start + 0.75 * (end - start if name == "uniform" else end))
        return drawn.fill_(1 if name == "bernoulli" else 0.75 if drawn.is_floating_point() else 0)


def condensed(tensor: torch.Tensor) -> torch.Tensor:
    """At most `PERIOD` sums, to each of which every so many-th element adds. It is linear, and misses no element."""
    flat = tensor.detach().to_dense().reshape(-1)
    whole, dtype = len(flat) - len(flat) % PERIOD, torch.promote_types(flat.dtype, torch.float32)
    sums = flat.new_zeros(min(len(flat), PERIOD), dtype=dtype)
    sums[: len(flat) - whole] = flat[whole:]
    for part in flat[:whole].view(-1, PERIOD).split(64) if whole else ():
        sums += part.sum(0, dtype=dtype)
    return sums


def probe_gradients(
    outputs: Sequence[Any], leaves: Mapping[str, torch.Tensor], *, condense: bool = False
) -> dict[str, torch.Tensor | None]:
    """The gradients of a fixed mixture of all outputs. No `.grad` is touched.

    With `condense`, each is `condensed` as soon as it is whole, so that they never all exist at once.
    """
    roots = [output for output in outputs if torch.is_tensor(output) and output.requires_grad]
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    if not roots or not leaves or not torch.is_grad_enabled():
        return {}
    # Scaled so that a loss is not drowned by the logits beside it.
    seeds = [pattern(root.shape, root) / max(root.numel(), 1) ** 0.5 for root in roots]
    sums: dict[str, torch.Tensor] = {}

    def take(name: str, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is not None:
            sums[name] = condensed(gradient) + sums.get(name, 0)
        return None if gradient is None or gradient.is_sparse else gradient.new_zeros(()).expand(gradient.shape)

    hooks = [leaf.register_hook(partial(take, name)) for name, leaf in leaves.items() if condense]
    try:
        gradients = torch.autograd.grad(roots, list(leaves.values()), seeds, allow_unused=True)
    finally:
        for hook in hooks:
            hook.remove()
    if condense:
        return {name: sums.get(name) for name in leaves}
    return {name: None if grad is None else grad.to_dense() for name, grad in zip_strict(leaves, gradients)}


def _pieces(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """Slices whose temporaries stay in the processor's cache. Those of a whole tensor cost more than a forward."""
    large = tensor.numel() > _PIECE_ELEMENTS and tensor.device.type == "cpu" and tensor.layout == torch.strided
    if not large:
        return [tensor]
    if len(tensor) > 1:
        rows = max(1, _PIECE_ELEMENTS * len(tensor) // tensor.numel())
        return [piece for part in tensor.split(rows) for piece in _pieces(part)]
    return _pieces(tensor[0])


def _norm(pieces: Iterable[torch.Tensor]) -> float:
    """The norm of the finite elements."""

    def of(piece: torch.Tensor) -> float:
        if piece.dtype == torch.float32 and piece.numel() <= _PIECE_ELEMENTS:
            quick = float(torch.linalg.vector_norm(piece))
            if 1e-12 < quick < math.inf:  # So no square overflowed, and none that matters underflowed.
                return quick
        wide = torch.promote_types(piece.dtype, torch.float64)
        return float(torch.linalg.vector_norm(piece.nan_to_num(0, 0, 0), dtype=wide))

    return math.hypot(*map(of, pieces))


def _finite_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two tensors are finite in the same places. A finite sum shows that all its terms are."""
    return bool((one.sum() + other.sum()).isfinite()) or torch.equal(one.isfinite(), other.isfinite())


def tolerance_of(precision: torch.dtype) -> float:
    """The share of its norm by which rounding in this dtype may change a tensor."""
    return _TOLERANCES.get(precision, _COARSEST_TOLERANCE)


def least_tolerance_of(precision: torch.dtype) -> float:
    """The tolerance of a dtype that needs no evidence. More takes a run which shows that it rounds so much."""
    return _LEAST_TOLERANCES.get(precision, tolerance_of(precision))


def _rounding(wanted: torch.Tensor, unrounded: Any) -> float:
    """The norm by which a value is from the same one in a run in float32, if that has it."""
    if not torch.is_tensor(unrounded) or unrounded.shape != wanted.shape:
        return 0.0
    return _norm(map(torch.sub, _pieces(unrounded), _pieces(wanted)))


def first_difference(
    expected: Mapping[str, Any],
    actual: Mapping[str, Any],
    allowed: torch.dtype | float,
    widened: Mapping[str, Any] | None = None,
) -> str | None:
    """Words for the first value that differs by more than a tolerance, or than rounding in a dtype explains.

    `widened` is what `expected` is in float32. A value may differ further if that shows it to be rounded so much.
    """
    tolerance = tolerance_of(allowed) if isinstance(allowed, torch.dtype) else allowed
    gradients = {
        name: _norm(_pieces(value))
        for name, value in expected.items()
        if name.startswith("gradient") and value is not None
    }
    floor = _NOISE_FLOOR * max(gradients.values(), default=0)
    for name, wanted in expected.items():
        got = actual.get(name)
        if not (torch.is_tensor(wanted) and torch.is_tensor(got)):
            if torch.is_tensor(wanted) or torch.is_tensor(got) or wanted != got:
                return f"{name} is {'missing' if got is None else 'not the same'}"
        elif wanted.shape != got.shape or wanted.dtype != got.dtype:
            return f"{name} is {got.dtype} {list(got.shape)} in place of {wanted.dtype} {list(wanted.shape)}"
        elif torch.equal(wanted, got):
            continue
        elif not (wanted.is_floating_point() or wanted.is_complex()):
            if (wanted != got).float().mean() > tolerance:
                return f"{name} is not the same"
        elif not all(map(_finite_alike, _pieces(wanted), _pieces(got))):
            return f"{name} is finite in other places"
        else:
            scale = max(gradients[name], floor) if name in gradients else _norm(_pieces(wanted))
            rounding = min(ROUNDING_FACTOR * _rounding(wanted, (widened or {}).get(name)), _COARSEST_TOLERANCE * scale)
            if (error := _norm(map(torch.sub, _pieces(got), _pieces(wanted)))) > max(tolerance * scale, rounding):
                return f"{name} differs by {error / max(scale, error):.2%}"
    return None
