"""The gradient hooks of parameters. They stay in torch's own tables, so that their handles can remove them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from planner.program.torch_internals import MutedHook, gradient_hooks


@contextmanager
def muted(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """A context in which autograd runs none of the hooks that these tensors have now."""
    hooks = [(table, dict(table)) for tensor in tensors for table in gradient_hooks(tensor) if table]
    try:
        for table, own in hooks:
            table.update(dict.fromkeys(own, MutedHook()))
        yield
    finally:
        for table, own in hooks:
            table.update({number: hook for number, hook in own.items() if number in table})


def before_accumulation(parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """Run the hooks of `register_hook`, and give the gradient that they leave."""
    for hook in list(gradient_hooks(parameter)[0].values()):
        if (changed := hook(gradient)) is not None:
            _refuse_unlike(hook, changed, gradient)
            gradient = changed
    return gradient


def after_accumulation(parameter: torch.Tensor) -> None:
    """Run the hooks of `register_post_accumulate_grad_hook`."""
    for hook in list(gradient_hooks(parameter)[1].values()):
        if hook(parameter) is not None:
            raise RuntimeError("Tensor post accumulate grad hooks should return None.")


def _refuse_unlike(hook: Callable[..., Any], changed: Any, gradient: torch.Tensor) -> None:
    """Raise the classes of error that autograd does."""
    name = getattr(hook, "__name__", type(hook).__name__)
    if not torch.is_tensor(changed):
        raise TypeError(f"The hook {name} must return a tensor or None, not a {type(changed).__name__}.")
    new, old = (f"{each.dtype} {list(each.shape)} on {each.device}" for each in (changed, gradient))
    if new != old:
        raise RuntimeError(f"The hook {name} has changed a gradient of {old} to {new}.")
