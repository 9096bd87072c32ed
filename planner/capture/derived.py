"""The weights that a hook derives before each use: those of pruning, and of the hook forms of weight and spectral norm.

Such a hook leaves its result in an attribute, such as `module.weight`. It runs on a worker, and so copies the result to
a buffer there, which no module lists. The attribute is filled from that buffer if the script reads it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from planner import patches
from planner.program.torch_internals import derived_attributes, unhandled

_BUFFERS: weakref.WeakKeyDictionary[nn.Module, dict[str, Tensor]] = weakref.WeakKeyDictionary()


def _source(module: nn.Module, name: str) -> Tensor:
    return getattr(module, f"{name}_orig" if hasattr(module, f"{name}_orig") else f"{name}_v")


class DerivedWeight(NamedTuple):
    """An attribute that a hook computes, and the buffer with its value in the latest call."""

    module: nn.Module
    name: str
    hook: Any
    buffer: Tensor

    @property
    def device(self) -> torch.device:
        """Where the script has the parameter behind it."""
        return _source(self.module, self.name).device

    def compute(self) -> Tensor:
        """The hook's result for the parameters as they are now. It changes nothing."""
        if hasattr(self.hook, "apply_mask"):
            return self.hook.apply_mask(self.module)
        iterates = {"do_power_iteration": False} if hasattr(self.hook, "n_power_iterations") else {}
        return self.hook.compute_weight(self.module, **iterates)


def derived_weights(model: nn.Module) -> dict[str, DerivedWeight]:
    """The derived weights of a model's sub-modules, by the key of each buffer. The model's own hooks run on the
    driver."""
    found = {}
    for path, module in model.named_modules():
        for name, hook in derived_attributes(module).items() if path else ():
            buffers = _BUFFERS.setdefault(module, {})
            source = _source(module, name)
            with unhandled(), torch.inference_mode(False):
                if name not in buffers or (buffers[name].shape, buffers[name].dtype) != (source.shape, source.dtype):
                    buffers[name] = torch.zeros(source.shape, dtype=source.dtype, device="cpu")
            found[f"{path}.{name}.latest"] = DerivedWeight(module, name, hook, buffers[name])
    return found


def copied_to_buffers(weights: Mapping[str, DerivedWeight], buffer_of: Callable[[str], Tensor]) -> Any:
    """A context in which each derived weight is copied to the buffer of its key, right after its hook has run."""

    def hooks() -> Iterator[AbstractContextManager[Any]]:
        for key, weight in weights.items():

            def copy(module: nn.Module, _: Any, key: str = key, name: str = weight.name) -> None:
                buffer_of(key).copy_(vars(module)[name].detach())

            handle = weight.module.register_forward_pre_hook(copy)
            yield patches.register(key, handle.remove, "thread", "The script may read what the hook computes.")

    return patches.together(hooks())
