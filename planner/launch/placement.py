"""Does for every module of a launched script what `parallelize` does for the one model that it is given first."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from planner import patches
from planner.capture.call import weights_of
from planner.capture.memory import device_of
from planner.frontend.integrations import transformers
from planner.frontend.moves import Conversion, apply_on_gpu
from planner.launch.loading import loading_on_the_host
from planner.program.torch_internals import MODULE_CONVERSION, intercepted_functions

_autocasts: dict[int, Callable[[], AbstractContextManager[Any]]] = {}
"""The autocast of each model that accelerate has prepared, by the model's id."""


def placing_on_the_host() -> Iterator[AbstractContextManager[Any]]:
    """The patches that keep in the host's memory the modules that a script loads onto a GPU, or moves there."""
    yield from loading_on_the_host()
    for name in ("to", "cuda"):
        yield patches.wrap(nn.Module, name, _move, "launch", "The GPU's memory belongs to a worker.")
    yield intercepted_functions(apply_on_gpu, "launch")
    yield patches.after_import("transformers.trainer", _patch_trainer, "launch")
    yield patches.after_import("accelerate.accelerator", _patch_accelerator, "launch")


def _move(move: Callable[..., nn.Module], module: nn.Module, /, *args: Any, **kwargs: Any) -> nn.Module:
    if MODULE_CONVERSION in vars(module) or any(map(nn.parameter.is_lazy, weights_of(module).values())):
        return move(module, *args, **kwargs)
    vars(module)[MODULE_CONVERSION] = Conversion(module, None)
    try:
        return move(module, *args, **kwargs)
    finally:
        del vars(module)[MODULE_CONVERSION]


def _patch_trainer(library: Any) -> Iterator[patches.Patch]:
    def make_trainer(plain: Any, trainer: Any, model: Any = None, *args: Any, **kwargs: Any) -> None:
        mapped = _as_on_one_gpu(model)
        plain(trainer, model, *args, **kwargs)
        if mapped:
            trainer.model.to(trainer.args.device)

    def make_model(plain: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        model = plain(trainer, *args, **kwargs)
        return model.to(trainer.args.device) if _as_on_one_gpu(model) else model

    for name, around in (("__init__", make_trainer), ("call_model_init", make_model)):
        yield patches.wrap(library.Trainer, name, around, "launch", "With several GPUs it would use `DataParallel`.")


def _patch_accelerator(library: Any) -> Iterator[patches.Patch]:
    def prepare(plain: Any, accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if accelerator.native_amp:
            _autocasts[id(model)] = accelerator.autocast
            weakref.finalize(model, _autocasts.pop, id(model), None)
        return plain(accelerator, model, *args, **kwargs)

    yield patches.wrap(library.Accelerator, "prepare_model", prepare, "launch", "Its autocast must surround the call.")


def autocast_of(model: nn.Module) -> AbstractContextManager[Any]:
    """The autocast that accelerate has put into a model's forward, if any.

    It must be on around the call, where the pipeline sees it: CUDA's does nothing within a model on the CPU.
    """
    return _autocasts.get(id(model), nullcontext)()


def _as_on_one_gpu(model: Any) -> bool:
    """Keep the Trainer from wrapping a model. Returns whether that leaves it on the CPU, for the caller to move."""
    if not (isinstance(model, nn.Module) and (attributes := transformers.attributes(model))):
        return False
    vars(model).update(attributes)
    return device_of(model.parameters()).type == "cpu"
