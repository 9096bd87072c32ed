"""TRL's trainers that score a reference with the same model."""

from __future__ import annotations

import sys

from torch import nn

from planner.program.torch_internals import forward_hooks

_HOOK = "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"


def drop_repeated_hooks(model: nn.Module) -> bool:
    """Leave one of the hooks that make an embedding's output need a gradient. More do no more.

    These trainers switch gradient checkpointing off and on in each step. Each time, transformers adds another such
    hook, for which the model would be captured again. Returns whether any was dropped.
    """
    dropped = False
    for module in model.modules() if "trl" in sys.modules else ():
        hooks = forward_hooks(module)
        for number in [number for number, hook in hooks.items() if getattr(hook, "__qualname__", "") == _HOOK][1:]:
            del hooks[number]
            dropped = True
    return dropped
