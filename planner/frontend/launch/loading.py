"""Loads into the host's memory what a script loads onto a GPU. So `device_map` means "wherever it fits"."""

from __future__ import annotations

import functools
import inspect
import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any
from unittest import mock

import safetensors.torch
import torch
from safetensors.torch import load_file
from torch import nn

from planner.capture.call import weights_of
from planner.capture.memory import size_bytes
from planner.capture.on_host import named_gpu
from planner.frontend.integrations.accelerate import show_device_map
from planner.frontend.launch.imports import after_import
from planner.frontend.moves import DRIVERS_SHARE_BYTES
from planner.frontend.optimizers.on_host import adapt_optimizers
from planner.frontend.tensors.host_backed import has_room, leave_gpu, show
from planner.program.nested import map_tensors
from planner.program.torch_internals import leaves, storage_id

_ON_THE_HOST = {"": "cpu"}
_PLAIN = (torch.Tensor, nn.Parameter)
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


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


class Loading:
    """Steps into the loaders of torch, safetensors, transformers, diffusers and accelerate."""

    def __init__(self, stack: ExitStack) -> None:
        """`stack` undoes all that this puts in place."""
        self._stack = stack
        self._asked: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        """The device map of each model that transformers is loading."""
        stack.enter_context(mock.patch.object(torch, "load", _restoring_on_the_host(torch.load)))
        stack.enter_context(mock.patch.object(safetensors.torch, "load_file", _reading_on_the_host(load_file)))
        stack.enter_context(after_import("transformers.modeling_utils", self._meet_transformers))
        stack.enter_context(after_import("transformers.integrations.bitsandbytes", self._meet_quantizer))
        stack.enter_context(after_import("diffusers.models.modeling_utils", self._meet_diffusers))
        stack.enter_context(after_import("accelerate.big_modeling", self._meet_accelerate))

    def _meet_transformers(self, library: ModuleType) -> None:
        if not hasattr(library, "_get_device_map"):  # The model is then taken off its GPUs at its first call.
            return
        place, initialize = library._get_device_map, library.PreTrainedModel.initialize_weights

        def get_device_map(model: nn.Module, device_map: Any, max_memory: Any, quantizer: Any, *rest: Any) -> Any:
            # Other quantizers pack their weights for the device that they are loaded onto.
            portable = quantizer is None or type(quantizer).__name__ == "Bnb4BitHfQuantizer"
            if rest or not (portable and _is_for_the_host(_as_dict(device_map))):
                return place(model, device_map, max_memory, quantizer, *rest)
            self._asked[model] = device_map
            return dict(_ON_THE_HOST)

        @functools.wraps(initialize)
        def initialize_weights(model: nn.Module) -> None:
            """Weights that the files lack are drawn next, and must get the draws of the GPU's generator."""
            if (asked := self._asked.pop(model, None)) is not None:
                shown = show_device_map(model, _as_dict(asked))
                if isinstance(asked, str) or len(set(asked.values())) > 1:
                    vars(model)["hf_device_map"] = shown
            initialize(model)

        self._stack.enter_context(mock.patch.object(library, "_get_device_map", get_device_map))
        self._stack.enter_context(mock.patch.object(library.PreTrainedModel, "initialize_weights", initialize_weights))

    def _meet_quantizer(self, library: ModuleType) -> None:
        if not hasattr(library, "Bnb4bitQuantize"):
            return
        quantize = library.Bnb4bitQuantize.convert

        @functools.wraps(quantize)
        def convert(operation: Any, tensors: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            """The GPU quantizes one tensor at a time: it is quicker, and may round otherwise than the CPU."""
            model: Any = kwargs.get("model")
            if model not in self._asked or (gpu := _gpu_of(_as_dict(self._asked[model]))) is None:
                return quantize(operation, tensors, *args, **kwargs)
            tensors = map_tensors(lambda each: each.to(gpu) if has_room(gpu, size_bytes([each])) else each, tensors)
            quantized = quantize(operation, tensors, *args, **kwargs)
            for tensor in weights_of(nn.ParameterList(quantized.values())).values():
                leave_gpu(tensor, shared=True)
                show(tensor, None)
            del tensors
            torch.cuda.empty_cache()
            return quantized

        self._stack.enter_context(mock.patch.object(library.Bnb4bitQuantize, "convert", convert))

    def _meet_diffusers(self, library: ModuleType) -> None:
        load = _loading_on_the_host(library.ModelMixin.from_pretrained.__func__)
        self._stack.enter_context(mock.patch.object(library.ModelMixin, "from_pretrained", classmethod(load)))

    def _meet_accelerate(self, library: ModuleType) -> None:
        load = _loading_on_the_host(library.load_checkpoint_and_dispatch)
        self._stack.enter_context(mock.patch.object(library, "load_checkpoint_and_dispatch", load))


def _loading_on_the_host(load: Any) -> Any:
    """Wrap a function that takes a `device_map`, and returns a model."""

    @functools.wraps(load)
    def loading(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(load).bind(*args, **kwargs)
        named: Any = given.arguments.get("kwargs", given.arguments)
        asked = named.get("device_map")
        if asked is None or named.get("quantization_config") or not _is_for_the_host(_as_dict(asked)):
            return load(*args, **kwargs)
        named["device_map"] = dict(_ON_THE_HOST)
        loaded = load(*given.args, **given.kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        vars(model)["hf_device_map"] = show_device_map(model, _as_dict(asked))
        return loaded

    return loading


def _is_large(file: Any) -> bool:
    return isinstance(file, (str, os.PathLike)) and os.path.isfile(file) and os.path.getsize(file) > DRIVERS_SHARE_BYTES


def _reading_on_the_host(read: Any) -> Any:
    @functools.wraps(read)
    def reading(filename: Any, device: Any = "cpu", *args: Any, **kwargs: Any) -> Any:
        if (gpu := named_gpu(device)) is None or not _is_large(filename):
            return read(filename, device, *args, **kwargs)
        adapt_optimizers()
        return {name: show(tensor.clone(), gpu) for name, tensor in read(filename, "cpu", *args, **kwargs).items()}

    return reading


def _restoring_on_the_host(load: Any) -> Any:
    """Wrap `torch.load`. A file whose tensors are not all in plain containers is loaded as ever."""

    @functools.wraps(load)
    def restoring(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not (torch.cuda.is_available() and _is_large(f) and (map_location is None or named_gpu(map_location))):
            return load(f, map_location, *args, **kwargs)
        gpus: dict[int, torch.device] = {}

        def place(storage: Any, saved_on: str) -> Any:
            if gpu := named_gpu(saved_on if map_location is None else map_location):
                gpus[storage_id(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))] = gpu
            return storage

        loaded = load(f, place, *args, **kwargs)
        tensors = [leaf for leaf in leaves(loaded) if type(leaf) in _PLAIN and leaf.layout == torch.strided]
        if gpus.keys() - set(map(storage_id, tensors)):
            return load(f, map_location, *args, **kwargs)
        for tensor in tensors:
            show(tensor, gpus.get(storage_id(tensor)))
        adapt_optimizers()
        return loaded

    return restoring
