"""Keeps the loop of Hugging Face's Trainer from waiting for each loss, and from reading each gradient.

After each call the loop tests the loss, and adds it to the sum that it will log. For one that is not finite it adds the
mean so far. Both steps are taken here instead, on futures, and the loop gets a zero. So the sum is a future of the very
same number, which only the logging waits for.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from types import CodeType
from typing import Any

import torch

from planner import patches
from planner.frontend.tensors.bulk import clip_on_workers
from planner.frontend.tensors.future import computed_later

_LOSS, _USES = "tr_loss_step", 5
"""The loop's variable, and how often it is read: by two tests, twice for its device, and for the sum."""
_NAMES = frozenset({"logging_nan_inf_filter", "isnan", "isinf", "_tr_loss", "_globalstep_last_logged"})
_CLIP = "_clip_grad_norm_dtensor_aware"


@functools.lru_cache(maxsize=64)
def _is_the_loop(code: CodeType) -> bool:
    """Whether code is the Trainer's own loop, and does no more with a loss than is known."""
    own = getattr(sys.modules["transformers.trainer"].Trainer, "_run_epoch", None)
    if code is not getattr(own, "__code__", None) or not _NAMES.issubset(code.co_names):
        return False
    loads = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    return sum(names.count(_LOSS) if isinstance(names, tuple) else names == _LOSS for names in loads) == _USES


def _may_go_ahead(trainer: Any) -> bool:
    """One call to a step has nothing to overlap. A search for the batch size must get each error in time."""
    return trainer.args.gradient_accumulation_steps > 1 and not trainer.args.auto_find_batch_size


def reads_each_loss(trainer: Any) -> bool:
    """A guess at whether a trainer waits for each call. One with a loss of its own mostly does, for its metrics."""
    base = sys.modules["transformers.trainer"].Trainer
    loop = getattr(getattr(type(trainer), "_run_epoch", None), "__code__", None)
    return not (
        loop and _is_the_loop(loop) and _may_go_ahead(trainer) and type(trainer).compute_loss is base.compute_loss
    )


def _add_loss(steps: int, filters: bool, total: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
    return total.clone().add_(total / steps if filters and not loss.isfinite() else loss)


def _patch_trainer(library: Any) -> Iterator[AbstractContextManager[Any]]:
    stack, wrapped = ExitStack(), set()

    def wrap(cls: type) -> None:
        wrapped.add(cls)
        stack.enter_context(patches.wrap(cls, "training_step", step, "pipeline", "The loop would wait for each loss."))

    def step(plain: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        loss = plain(trainer, *args, **kwargs)
        if not _is_the_loop(sys._getframe(2).f_code):  # A subclass's own method must get the true loss.
            outermost = next(cls for cls in type(trainer).__mro__ if "training_step" in vars(cls))
            if outermost not in wrapped:
                wrap(outermost)
            return loss
        total = trainer._tr_loss
        if not (_may_go_ahead(trainer) and torch.is_tensor(loss) and (loss.shape, loss.device) == ((), total.device)):
            return loss
        steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
        later = computed_later(functools.partial(_add_loss, steps, trainer.args.logging_nan_inf_filter), total, loss)
        if later is None:
            return loss
        trainer._tr_loss = later
        return torch.zeros((), dtype=total.dtype, device=total.device)

    yield stack
    wrap(library.Trainer)


def _clip(
    plain: Callable[..., Any], accelerator: Any, parameters: Any, max_norm: float, norm_type: float = 2, **options: Any
) -> Any:
    """accelerate's clipping, which is torch's but for an infinite `max_norm`: that only measures."""
    parameters, limit = list(parameters), None if max_norm == float("inf") else max_norm
    total = None if any(options.values()) else clip_on_workers(parameters, limit, norm_type)
    return plain(accelerator, parameters, max_norm, norm_type, **options) if total is None else total


def _patch_accelerate(library: Any) -> Iterator[patches.Patch]:
    if hasattr(library.Accelerator, _CLIP):  # Earlier releases call torch's function.
        yield patches.wrap(library.Accelerator, _CLIP, _clip, "pipeline", "It makes handles of each gradient.")


@patches.Shared
def trainers_go_ahead() -> Iterator[AbstractContextManager[Any]]:
    """The patches, which serve all pipelines."""
    yield patches.after_import("transformers.trainer", _patch_trainer, "pipeline")
    yield patches.after_import("accelerate.accelerator", _patch_accelerate, "pipeline")
