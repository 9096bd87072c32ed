"""`zero_grad` and `clip_grad_norm_` for all of a model's handles at once.

torch's own code reads each `.grad` several times, and every reading makes a handle. Where all gradients are plain ones
that only the workers have, the same commands are sent without that. In any other case torch's code runs.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from planner import patches
from planner.capture.dict_watch import DictWatch
from planner.frontend.tensors.handles import target_of
from planner.frontend.tensors.host_backed import shown_device
from planner.program import torch_internals

if TYPE_CHECKING:
    from planner.frontend.tensors.weights import Weights

_PARAMETERS = nn.Module.parameters.__code__
_WALK = ("parameters", "named_parameters", "named_modules", torch_internals.MODULE_MEMBER_WALK)
"""The methods through which a module lists its parameters."""
_KIND = operator.attrgetter("dtype", "device")


class ParameterListing:
    """A module's parameters, for as long as no module in it gains, loses or exchanges a member."""

    def __init__(self, module: nn.Module) -> None:
        self.module, modules = module, list(module.modules())
        self._attributes = list(map(vars, modules))
        self._tables = [torch_internals.member_tables(each) for each in self._attributes]
        tables = [table for pair in self._tables for table in pair if isinstance(table, dict)]
        self._watch = DictWatch([*self._attributes, *tables])
        self._watch.clear(self._watch.suspects())
        self.parameters = list(module.parameters())
        classes = set(map(type, modules))
        own_ways = (getattr(cls, name) is not getattr(nn.Module, name) for cls in classes for name in _WALK)
        self._is_ordinary = len(tables) == 2 * len(modules) and not any(own_ways)
        self._is_ordinary &= all(each.keys().isdisjoint(_WALK) for each in self._attributes)

    def holds(self) -> bool:
        """Whether the module would list the same parameters now."""
        for index in (suspects := self._watch.suspects()):
            if index >= len(self._attributes) or not self._attributes[index].keys().isdisjoint(_WALK):
                return False
            if any(map(operator.is_not, torch_internals.member_tables(self._attributes[index]), self._tables[index])):
                return False
        self._watch.clear(suspects)
        return self._is_ordinary


@patches.Shared
def gradients_in_bulk() -> Iterator[AbstractContextManager[Any]]:
    """The patches, which serve all pipelines."""
    reason = "It would make a handle for each gradient, which takes longer than a small model's step."
    yield patches.wrap(Optimizer, "zero_grad", _zero_optimizer, "pipeline", reason)
    yield patches.wrap(nn.Module, "zero_grad", _zero_module, "pipeline", reason)
    yield torch_internals.around_clipping(_clip, reason)


def _owner(parameters: Iterable[Tensor]) -> Weights | None:
    """The owner of the first handle."""
    return target.owner if (target := next(filter(None, map(target_of, parameters)), None)) else None


def _parameters_of(module: nn.Module, owner: Weights) -> list[Tensor]:
    with owner.lock:
        if owner.listing is None or owner.listing.module is not module or not owner.listing.holds():
            owner.listing = ParameterListing(module)
        return list(owner.listing.parameters)


@torch.compiler.disable
def _zero_optimizer(plain: Callable[..., None], optimizer: Optimizer, set_to_none: bool = True) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    owner = _owner(parameters) if set_to_none else None
    return _drop(parameters, owner) if owner else plain(optimizer, set_to_none)


@torch.compiler.disable
def _zero_module(plain: Callable[..., None], module: nn.Module, set_to_none: bool = True) -> None:
    owner = _owner(module.parameters()) if set_to_none else None
    return _drop(_parameters_of(module, owner), owner) if owner else plain(module, set_to_none)


def _drop(parameters: list[Tensor], owner: Weights) -> None:
    with owner.lock:
        keys, others = owner.with_remote_grads(parameters)
        owner.drop_grads(keys)
    for parameter in others:
        if parameter.grad is not None:
            parameter.grad = None


def _listed(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The items. `model.parameters()` would walk every module, so it is answered from a listing if it has not begun."""
    if inspect.isgenerator(parameters) and parameters.gi_code is _PARAMETERS:
        given = inspect.getgeneratorlocals(parameters)
        whole = inspect.getgeneratorstate(parameters) == inspect.GEN_CREATED and given["recurse"]
        if whole and (owner := _owner(nn.Module.parameters(given["self"]))) and _lists_plainly(given["self"]):
            parameters.close()
            return _parameters_of(given["self"], owner)
    return list(parameters)


def _lists_plainly(module: nn.Module) -> bool:
    return getattr(module.parameters, "__func__", None) is nn.Module.parameters


@torch.compiler.disable
def _clip(
    plain: Callable[..., Tensor],
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    if not (torch.is_tensor(parameters) or foreach) and (listed := _listed(parameters)):
        parameters = listed
        if (total := clip_on_workers(listed, max_norm, norm_type, must_be_finite=error_if_nonfinite)) is not None:
            return total
    return plain(parameters, max_norm, norm_type, error_if_nonfinite, foreach)


def clip_on_workers(
    parameters: list[Tensor], max_norm: float | None, order: float, *, must_be_finite: bool = False
) -> Tensor | None:
    """Give the gradients' total norm, and clip them to a `max_norm`. With None, nothing was changed."""
    if (owner := _owner(parameters)) is None:
        return None
    with owner.lock, torch.no_grad():
        keys, others = owner.with_remote_grads(parameters)
        if not keys or len(set(keys)) < len(keys) or any(parameter.grad is not None for parameter in others):
            return None
        total = _total_norm(owner, keys, float(order))
        if total is None or (must_be_finite and not total.isfinite()):
            return None
        if max_norm is not None:
            probe = torch.ones_like(total)
            probe.grad = torch.ones_like(total)
            nn.utils.clip_grads_with_norm_(probe, max_norm, total)  # It leaves the factor, as torch rounds it.
            if (factor := probe.grad.item()) != 1:
                owner.edit_remote_grads("mul_", (factor,), keys)
        return total


def _total_norm(owner: Weights, keys: list[str], order: float) -> Tensor | None:
    """None for gradients of several dtypes or devices."""
    tensors = list(map(owner.tensors.__getitem__, keys))
    with torch_internals.unhandled():
        alike = len(set(map(_KIND, tensors))) == 1 and len(set(map(shown_device, tensors))) == 1
    if not alike:
        return None
    norms = torch.tensor(owner.grad_norms(keys, order), dtype=tensors[0].dtype.to_real(), device=tensors[0].device)
    return torch.linalg.vector_norm(norms, order)
