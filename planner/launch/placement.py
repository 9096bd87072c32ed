"""Does for every module of a launched script what `parallelize` does for the one model that it is given first."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import nn

from planner.capture.call import weights_of
from planner.capture.memory import device_of, free_bytes, size_bytes
from planner.frontend.integrations import transformers
from planner.frontend.moves import Conversion, apply_on_gpu
from planner.launch.imports import after_import
from planner.launch.loading import Loading
from planner.program.torch_internals import MODULE_CONVERSION, intercepted_functions

_SHARE_OF_A_GPU = 0.5
"""Frozen modules may take this much of a card's free memory, all together."""


class HostPlacement:
    """Keeps in the host's memory the modules that a script loads onto a GPU, or moves there."""

    def __init__(self, stack: ExitStack) -> None:
        """`stack` undoes all that this puts in place."""
        self._stack, self._loading = stack, Loading(stack)
        self._autocasts: dict[int, tuple[weakref.ref[nn.Module], Callable[[], AbstractContextManager[Any]]]] = {}
        for name in ("to", "cuda"):
            stack.enter_context(mock.patch.object(nn.Module, name, self._guarded(getattr(nn.Module, name))))
        stack.enter_context(intercepted_functions(apply_on_gpu))
        stack.enter_context(after_import("transformers.trainer", self._meet_trainer))
        stack.enter_context(after_import("accelerate.accelerator", self._meet_accelerator))

    def _guarded(self, move: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
        @functools.wraps(move)
        def guarded(module: nn.Module, /, *args: Any, **kwargs: Any) -> nn.Module:
            lazy = any(map(nn.parameter.is_lazy, weights_of(module).values()))
            if lazy or MODULE_CONVERSION in vars(module):
                return move(module, *args, **kwargs)
            vars(module)[MODULE_CONVERSION] = Conversion(module, None, _frozen_and_small)
            try:
                return move(module, *args, **kwargs)
            finally:
                del vars(module)[MODULE_CONVERSION]

        return guarded

    def _meet_trainer(self, library: ModuleType) -> None:
        trainer = library.Trainer
        make_trainer, make_model = trainer.__init__, trainer.call_model_init

        @functools.wraps(make_trainer)
        def __init__(instance: Any, model: Any = None, *args: Any, **kwargs: Any) -> None:
            mapped = _as_on_one_gpu(model)
            make_trainer(instance, model, *args, **kwargs)
            if mapped:
                instance.model.to(instance.args.device)

        @functools.wraps(make_model)
        def call_model_init(instance: Any, *args: Any, **kwargs: Any) -> Any:
            model = make_model(instance, *args, **kwargs)
            return model.to(instance.args.device) if _as_on_one_gpu(model) else model

        self._stack.enter_context(mock.patch.multiple(trainer, __init__=__init__, call_model_init=call_model_init))

    def _meet_accelerator(self, library: ModuleType) -> None:
        prepare = library.Accelerator.prepare_model

        @functools.wraps(prepare)
        def prepare_model(accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if accelerator.native_amp:
                self._autocasts[id(model)] = weakref.ref(model), accelerator.autocast
            return prepare(accelerator, model, *args, **kwargs)

        self._stack.enter_context(mock.patch.object(library.Accelerator, "prepare_model", prepare_model))

    def autocast(self, model: nn.Module) -> AbstractContextManager[Any]:
        """The autocast that accelerate has put into a model's forward, if any.

        It must be on around the call, where the pipeline sees it: CUDA's does nothing within a model on the CPU.
        """
        known = self._autocasts.get(id(model))
        return known[1]() if known and known[0]() is model else nullcontext()


def _as_on_one_gpu(model: Any) -> bool:
    """Keep the Trainer from wrapping a model. Returns whether that leaves it on the CPU, for the caller to move."""
    if not (isinstance(model, nn.Module) and (attributes := transformers.attributes(model))):
        return False
    vars(model).update(attributes)
    return device_of(model.parameters()).type == "cpu"


def _frozen_and_small(weights: list[torch.Tensor], device: torch.device) -> bool:
    """Whether these weights, such as a teacher's, are better off on the GPU, where they will be called."""
    taken_bytes = torch.cuda.memory_allocated(device)
    small = taken_bytes + size_bytes(weights) <= _SHARE_OF_A_GPU * (taken_bytes + free_bytes(device))
    return small and not any(weight.requires_grad for weight in weights)
