"""bitsandbytes: the tensors beside a 4-bit weight, and its optimizers as data."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from planner.errors import CaptureError

_SEPARABLE = {f"{p}{name}{bits}" for p in ("", "Paged") for name in ("Adam", "AdamW") for bits in ("", "8bit", "32bit")}
_OWN = {"absmax": "absmax", "quant_map": "code"}
PACKED_IN_SETTINGS = "nested_offset"
"""The one tensor of a state that `state_dict` does not have under its own name."""


def _places(state: Any) -> dict[str, tuple[Any, str]]:
    places = {name: (state, attribute) for name, attribute in _OWN.items()}
    if state.nested:
        places.update({f"nested_{name}": (state.state2, attribute) for name, attribute in _OWN.items()})
        places[PACKED_IN_SETTINGS] = state, "offset"
    return places


def state_tensors(owner: Tensor | nn.Module) -> dict[str, Tensor]:
    """The tensors of the quantization state of a 4-bit weight or layer, named as in `state_dict`. Others have none."""
    state = vars(owner).get("quant_state")
    if not type(state).__module__.startswith("bitsandbytes."):
        return {}
    return {name: getattr(holder, attribute) for name, (holder, attribute) in _places(state).items()}


def settings_entry(parameter: Tensor) -> dict[str, Tensor]:
    """The rest of that state, as `state_dict` packs it."""
    packed = vars(parameter)["quant_state"].as_dict(packed=True)
    return {name: tensor for name, tensor in packed.items() if name.startswith("quant_state.")}


def give_state(stand_in: Tensor, parameter: Tensor, replace: Callable[[Tensor], Tensor]) -> None:
    """Give a stand-in the state of a 4-bit weight, with other tensors in it."""
    vars(stand_in)["quant_state"] = state = copy.copy(vars(parameter)["quant_state"])
    state.state2 = copy.copy(state.state2)
    for holder, attribute in _places(state).values():
        setattr(holder, attribute, replace(getattr(holder, attribute)))


@contextmanager
def settled_layers(model: nn.Module) -> Iterator[None]:
    """A context in which no 4-bit layer rewrites its parameters as it runs.

    A layer's first call converts its bias for good, which is done here. And on some CPUs, a call in eval mode repacks
    the weight for a kernel that a worker may lack, which is switched off.
    """
    library = sys.modules.get("bitsandbytes")
    layers: list[Any] = [m for m in model.modules() if isinstance(m, library.nn.Linear4bit)] if library else []
    repacking = [layer for layer in layers if getattr(layer, "support_avx512bf16_for_cpu", False)]
    for layer in layers:
        if layer.bias is not None and layer.compute_dtype not in (None, layer.bias.dtype):
            layer.bias.data = layer.bias.data.to(layer.compute_dtype)
    try:
        for layer in repacking:
            layer.support_avx512bf16_for_cpu = False
        yield
    finally:
        for layer in repacking:
            layer.support_avx512bf16_for_cpu = True


def refuse_8_bit_weights(model: nn.Module) -> None:
    """Raise for a weight of LLM.int8(), whose layer moves its tensors about as it runs."""
    library = sys.modules.get("bitsandbytes")
    for key, parameter in model.named_parameters():
        if library and isinstance(parameter, library.nn.Int8Params):
            raise CaptureError(
                f"Parameter {key} is in bitsandbytes' 8 bits, whose layer rewrites it at each call, which a worker "
                "cannot do. Load the model in 4 bits, or quantize it with torchao."
            )


def is_separable(cls: type) -> bool:
    """Whether a class is one of the library's own Adam and AdamW, which step each parameter by itself."""
    return cls.__name__ in _SEPARABLE and cls.__module__.startswith("bitsandbytes.optim.")


def attributes(optimizer: Any, key_of: Callable[[Tensor], str | None]) -> dict[str, Any]:
    """All that the step of such an optimizer reads beside its groups. The process's manager has the overrides."""
    manager, overrides = optimizer.mng, {}
    waiting = [] if optimizer.initialized else manager.module_weight_config_triple
    by_module = {id(getattr(module, name)): config for module, name, config in waiting}
    for number, group in enumerate(optimizer.param_groups):
        for place, p in enumerate(group["params"]):
            config = {**manager.index2config.get((number, place), {}), **manager.pid2config.get(id(p), {})}
            if (config := by_module.get(id(p), config)) and (key := key_of(p)) is not None:
                overrides[key] = config
    return {"optimizer_name": optimizer.optimizer_name, "args": dict(vars(optimizer.args)), "overrides": overrides}


def complete(optimizer: torch.optim.Optimizer, weights: Mapping[str, Tensor]) -> None:
    """Make an optimizer that has been given its `attributes` ready to step. The plan has room, so nothing is paged."""
    own = vars(optimizer)
    overrides = {id(weights[key]): config for key, config in own.pop("overrides").items() if key in weights}
    own.update(args=SimpleNamespace(**own["args"]), mng=SimpleNamespace(pid2config=overrides, index2config={}))
    own.update(initialized=True, is_paged=False, name2qmap={})


def awaits_quantization(parameter: Tensor) -> bool:
    """Whether this is a 4-bit weight that is still in full precision. Moving it quantizes it, in place."""
    return vars(parameter).get("bnb_quantized") is False and not parameter.is_meta
