"""A model that accelerate has dispatched over several devices, or left in part on the CPU or the disk."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from planner.capture.on_host import named_gpu
from planner.errors import warn
from planner.frontend.meta import fill_meta
from planner.frontend.moves import show_weights
from planner.program.torch_internals import own_tensors

_NOT_A_DEVICE = ("cpu", "disk")


def show_device_map(model: nn.Module, device_map: Mapping[str, Any]) -> dict[str, Any]:
    """Let weights on the host report the GPUs of a device map, or its first GPU. Gives the map that then holds."""
    gpus = {name: None if place in _NOT_A_DEVICE else named_gpu(place) for name, place in device_map.items()}
    if (first := next(filter(None, gpus.values()), None)) is None:
        return {"": "cpu"}
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, gpu in sorted(({"": first} | gpus).items(), key=lambda item: len(item[0])):
        if name in modules:
            show_weights(modules[name], gpu or first)
    return {name: (gpu or first).index for name, gpu in gpus.items()}


def undispatch(model: nn.Module) -> None:
    """Take accelerate's hooks off a model, and give it its offloaded weights from where they were put."""
    library: Any = sys.modules.get("accelerate.hooks")
    hooked = [module for module in model.modules() if "_hf_hook" in vars(module)] if library else []
    hooked = [each for each in hooked if all(isinstance(h, library.AlignDevicesHook) for h in _hooks(each._hf_hook))]
    if not hooked:
        return
    found: dict[tuple[int, torch.Size], torch.Tensor] = {}
    gpus = [named_gpu(hook.execution_device) for module in hooked for hook in _hooks(module._hf_hook)]
    for module in hooked:
        for hook in _hooks(module._hf_hook):
            _read_offloaded(module, hook, found)
        _unhook(module, library)
    _restart_adapters(model)
    for module in model.modules():
        if getattr(getattr(module, "config", None), "tie_word_embeddings", False) and "hf_device_map" in vars(module):
            module.tie_weights()  # type: ignore[operator]
    maps = [module for module in model.modules() if "hf_device_map" in vars(module)]
    show_device_map(model, {"": next(filter(None, gpus), "cpu")})
    for module in maps:
        vars(module)["hf_device_map"] = show_device_map(module, vars(module)["hf_device_map"])


def _hooks(hook: Any) -> Iterator[Any]:
    yield from (each for inner in hook.hooks for each in _hooks(inner)) if hasattr(hook, "hooks") else (hook,)


def _read_offloaded(module: nn.Module, hook: Any, found: dict[tuple[int, torch.Size], torch.Tensor]) -> None:
    """A call through the hooks unties weights. Those that were stored as one are tied again, with `found`."""
    for prefix, part in module.named_modules() if hook.place_submodules else [("", module)]:
        for table in own_tensors(part) if hook.offload else ():
            for name, tensor in table.items():
                if tensor is not None and tensor.is_meta:
                    value = hook.weights_map[f"{prefix}.{name}".lstrip(".")]
                    table[name] = found.setdefault((value.data_ptr(), value.shape), tensor)
                    fill_meta(tensor, value.to(tensor.dtype))


def _unhook(module: nn.Module, library: Any) -> None:
    if getattr(getattr(module.forward, "func", None), "__module__", None) != library.__name__:
        vars(module)["_hf_hook"] = library.ModelHook()  # Something is wrapped around the hooked forward.
        return
    del vars(module)["_hf_hook"]
    library.remove_hook_from_module(module)
    if getattr(module.forward, "__func__", None) is type(module).forward:
        del vars(module)["forward"]


def _restart_adapters(model: nn.Module) -> None:
    """PEFT moves a new adapter to its layer's device, so on an offloaded layer it has lost its first values."""
    library: Any = sys.modules.get("peft.tuners.lora")
    configs = getattr(model, "peft_config", {})
    layers = [module for module in model.modules() if library and isinstance(module, library.LoraLayer)]
    for layer, name in ((each, name) for each in layers for name in each.lora_A if name in configs):
        own, config = [*layer.lora_A[name].parameters(), *layer.lora_B[name].parameters()], configs[name]
        if own[0].is_meta and not config.inference_mode and config.init_lora_weights in (True, "gaussian"):
            for parameter in own:
                fill_meta(parameter, torch.zeros_like(parameter, device="cpu"))
            layer.reset_lora_parameters(name, config.init_lora_weights)
            warn(
                "PEFT has dropped the first values of the adapters on offloaded layers, so they are drawn again. To "
                "have the draws of a run on one large GPU, start the script with `planner launch`."
            )
