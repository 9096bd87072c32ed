"""Loads into the host's memory what a script loads onto a GPU. So `device_map` means "wherever it fits"."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from planner import patches
from planner.capture.on_host import named_gpu
from planner.frontend.integrations.accelerate import show_device_map
from planner.frontend.moves import quantize_for
from planner.frontend.tensor_files import keep_files_off_the_gpus
from planner.frontend.tensors.host_backed import show
from planner.program.integrations.bitsandbytes import awaits_quantization
from planner.program.nested import map_tensors

_ON_THE_HOST = {"": "cpu"}
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_REASON = "The model would be loaded onto a GPU whose memory belongs to a worker."
_asked: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
"""The device map of each model that transformers is loading."""


def _as_dict(device_map: Any) -> Mapping[str, Any]:
    """A device map in any of its forms. A strategy puts all on the first GPU, which no size is too large for."""
    if isinstance(device_map, Mapping):
        return device_map
    if isinstance(device_map, str) and device_map in _STRATEGIES:
        return {"": 0 if torch.cuda.is_available() else "cpu"}
    return {"": device_map}


def _gpu_of(device_map: Mapping[str, Any]) -> torch.device | None:
    return next((gpu for place in device_map.values() if place != "disk" and (gpu := named_gpu(place))), None)


def _is_for_the_host(device_map: Mapping[str, Any]) -> bool:
    """Whether a map has only places that the host's memory can stand in for."""
    return all(str(place) in ("cpu", "disk") or named_gpu(place) for place in device_map.values())


def _wrap(owner: Any, name: str, around: Any) -> list[patches.Patch]:
    return [patches.wrap(owner, name, around, "launch", _REASON)]


def loading_on_the_host() -> Iterator[AbstractContextManager[Any]]:
    """The patches on the loaders of torch, transformers, bitsandbytes, diffusers and accelerate."""
    yield keep_files_off_the_gpus()
    for name, make in {
        "bitsandbytes.nn.modules": lambda library: _wrap(library.Params4bit, "to", _move_packed),
        "transformers.modeling_utils": _patch_transformers,
        "transformers.integrations.bitsandbytes": _patch_quantizer,
        "diffusers.models.modeling_utils": lambda library: _wrap(library.ModelMixin, "from_pretrained", _load),
        "accelerate.big_modeling": lambda library: _wrap(library, "load_checkpoint_and_dispatch", _load),
        # In a child process it may have taken that function before these patches were made.
        "accelerate": lambda library: _wrap(library, "load_checkpoint_and_dispatch", _load),
    }.items():
        yield patches.after_import(name, make, "launch")


def _patch_transformers(library: Any) -> Iterator[patches.Patch]:
    if hasattr(library, "_get_device_map"):  # If not, the model is taken off its GPUs at its first call.
        yield from _wrap(library, "_get_device_map", _get_device_map)
        yield from _wrap(library.PreTrainedModel, "initialize_weights", _initialize_weights)


def _get_device_map(place: Any, model: nn.Module, device_map: Any, max_memory: Any, quantizer: Any, *rest: Any) -> Any:
    # Other quantizers pack their weights for the device that they are loaded onto.
    portable = quantizer is None or type(quantizer).__name__ == "Bnb4BitHfQuantizer"
    if rest or not (portable and _is_for_the_host(_as_dict(device_map))):
        return place(model, device_map, max_memory, quantizer, *rest)
    _asked[model] = device_map
    return dict(_ON_THE_HOST)


def _initialize_weights(initialize: Any, model: nn.Module) -> None:
    """Weights that the files lack are drawn next, and must get the draws of the GPU's generator."""
    if (asked := _asked.pop(model, None)) is not None:
        shown = show_device_map(model, _as_dict(asked))
        if isinstance(asked, str) or len(set(asked.values())) > 1:
            vars(model)["hf_device_map"] = shown
    initialize(model)


def _move_packed(move: Any, parameter: Any, *args: Any, **kwargs: Any) -> Any:
    gpu = awaits_quantization(parameter) and named_gpu(torch.empty(0).to(*args, **kwargs).device)
    return quantize_for(gpu, parameter, move) if gpu else move(parameter, *args, **kwargs)


def _patch_quantizer(library: Any) -> list[patches.Patch]:
    return _wrap(library.Bnb4bitQuantize, "convert", _quantize) if hasattr(library, "Bnb4bitQuantize") else []


def _quantize(quantize: Any, operation: Any, tensors: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Show transformers' quantizer the GPU, on which it then works."""
    model: Any = kwargs.get("model")
    if model in _asked and (gpu := _gpu_of(_as_dict(_asked[model]))):
        tensors = map_tensors(lambda tensor: show(tensor.detach(), gpu), tensors)
    return quantize(operation, tensors, *args, **kwargs)


def _load(load: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that takes a `device_map`, and returns a model."""
    given = inspect.signature(load).bind(*args, **kwargs)
    named = given.arguments.get("kwargs", given.arguments)
    asked = named.get("device_map")
    if asked is None or named.get("quantization_config") or not _is_for_the_host(_as_dict(asked)):
        return load(*args, **kwargs)
    named.update(device_map=dict(_ON_THE_HOST))
    loaded = load(*given.args, **given.kwargs)
    model: nn.Module = loaded[0] if isinstance(loaded, tuple) else loaded
    vars(model)["hf_device_map"] = show_device_map(model, _as_dict(asked))
    return loaded
