"""Loads into the host's memory what a script loads onto a GPU. So `device_map` means "wherever it fits"."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import nn

from planner.capture.on_host import named_gpu
from planner.frontend.integrations.accelerate import show_device_map
from planner.frontend.moves import quantize_for
from planner.frontend.tensor_files import keep_files_off_the_gpus
from planner.frontend.tensors.host_backed import show
from planner.launch.imports import after_import
from planner.program.integrations.bitsandbytes import awaits_quantization
from planner.program.nested import map_tensors

_ON_THE_HOST = {"": "cpu"}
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
    """Steps into the loaders of transformers, bitsandbytes, diffusers and accelerate."""

    def __init__(self, stack: ExitStack) -> None:
        """`stack` undoes all that this puts in place."""
        self._stack = stack
        self._asked: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        """The device map of each model that transformers is loading."""
        stack.callback(keep_files_off_the_gpus(self))
        stack.enter_context(after_import("bitsandbytes.nn.modules", self._meet_bitsandbytes))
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

    def _meet_bitsandbytes(self, library: ModuleType) -> None:
        move = library.Params4bit.to

        @functools.wraps(move)
        def to(parameter: Any, *args: Any, **kwargs: Any) -> Any:
            gpu = awaits_quantization(parameter) and named_gpu(torch.empty(0).to(*args, **kwargs).device)
            return quantize_for(gpu, parameter, move) if gpu else move(parameter, *args, **kwargs)

        self._stack.enter_context(mock.patch.object(library.Params4bit, "to", to))

    def _meet_quantizer(self, library: ModuleType) -> None:
        if not hasattr(library, "Bnb4bitQuantize"):
            return
        quantize = library.Bnb4bitQuantize.convert

        @functools.wraps(quantize)
        def convert(operation: Any, tensors: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            """Show it the GPU, on which it then quantizes."""
            model: Any = kwargs.get("model")
            if model in self._asked and (gpu := _gpu_of(_as_dict(self._asked[model]))):
                tensors = map_tensors(lambda tensor: show(tensor.detach(), gpu), tensors)
            return quantize(operation, tensors, *args, **kwargs)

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
        named = given.arguments.get("kwargs", given.arguments)
        asked = named.get("device_map")
        if asked is None or named.get("quantization_config") or not _is_for_the_host(_as_dict(asked)):
            return load(*args, **kwargs)
        named.update(device_map=dict(_ON_THE_HOST))
        loaded = load(*given.args, **given.kwargs)
        model: nn.Module = loaded[0] if isinstance(loaded, tuple) else loaded
        vars(model)["hf_device_map"] = show_device_map(model, _as_dict(asked))
        return loaded

    return loading
