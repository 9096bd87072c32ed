"""Compiled kernels that transformers and `kernels` download, and swap in for a model's layers.

They are built for the script's own card and torch, and loaded from its cache of the hub. No worker can import them.
So each layer gets its own forward back, as on a device for which the hub has no kernel.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from torch import nn

from planner import patches
from planner.errors import CaptureError

_NOT_ON_WORKERS = "No worker can import the hub's kernels."


def prevent_swaps() -> patches.Patch:
    """Have `kernels` download and swap nothing. It reads the variable when it is imported."""
    name, given = "DISABLE_KERNEL_MAPPING", os.environ.copy()
    os.environ.setdefault(name, "1")
    return patches.register(name, lambda: name in given or os.environ.pop(name, None), "launch", _NOT_ON_WORKERS)


def undo_swaps(model: nn.Module) -> None:
    """Give a model's layers their own forwards, which they then keep at `train()` and `eval()`.

    The library's own way back would also drop a forward that the user or a pipeline has put on such a layer.
    """
    for module in model.modules() if "kernels" in sys.modules else ():
        own = vars(module)
        if own.get("_use_kernels"):
            own.update(_use_kernels=False, _kernels_mode=None)
        for layer in (module, *own.get("_kernel_funcs", {}).values()):
            if vars(layer).pop("_kernel_repo", None) is None:
                continue
            if "_old_forward" in vars(layer):  # accelerate's hook stands in front.
                vars(layer)["_old_forward"] = type(layer).forward.__get__(layer)
            else:
                vars(layer).pop("forward", None)
    _undo_attention(model)


def _undo_attention(model: nn.Module) -> None:
    """Put the library's own attention in the place of a FlashAttention from the hub, whose name has a slash."""
    library = sys.modules.get("transformers.modeling_utils")
    parts: list[Any] = [each for each in model.modules() if library and isinstance(each, library.PreTrainedModel)]
    flashing = [each for each in parts if "/" in (name := each.config._attn_implementation or "") and "flash" in name]
    for part in flashing:
        caps_scores = getattr(part.config, "attn_logit_softcapping", None) is not None  # torch's fused one cannot.
        part.config._attn_implementation_internal = "sdpa" if part._supports_sdpa and not caps_scores else "eager"
        part.register_forward_pre_hook(_refuse_packed_rows_with_a_cache, with_kwargs=True)


def _refuse_packed_rows_with_a_cache(model: Any, _: Any, kwargs: dict[str, Any]) -> None:
    """FlashAttention keeps packed sequences apart in any case. The library's masks do so only by their positions, and
    only in a call that makes no cache."""
    given = {name for name, value in kwargs.items() if value is not None}
    caches = kwargs["use_cache"] if "use_cache" in given else getattr(model.config, "use_cache", False)
    if given.isdisjoint(("attention_mask", "past_key_values")) and (
        caches if "position_ids" in given else "cu_seq_lens_q" in given
    ):
        raise CaptureError(
            "This call may have several sequences packed into a row. The hub's FlashAttention cannot run on a worker, "
            "and transformers' own attention keeps those apart only if you pass `position_ids` and `use_cache=False`."
        )
