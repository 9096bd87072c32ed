"""Gives `nn.TransformerEncoder` the result of its path for inference, which no trace can take.

That path leaves padded positions out, and has zeros there before the last norm. The ordinary one computes them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from planner import patches

_PLAIN = nn.TransformerEncoder.forward


def _would_skip_padding(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    """Whether torch would, for a padding mask alone that leaves each row's tokens at its start."""
    first = encoder.layers[0]
    able = torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in (src, *first.parameters()))
    return able and src.dim() == 3 and not (first.training or trains or torch.is_autocast_enabled())


def _forward(
    plain: Callable[..., Tensor],
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    hindered = torch.compiler.is_compiling() or torch.overrides.has_torch_function((src,))
    if not hindered or mask is not None or src_key_padding_mask is None or not _would_skip_padding(encoder, src):
        return plain(encoder, src, mask, src_key_padding_mask, is_causal)
    padded, given = src_key_padding_mask != 0, src_key_padding_mask
    if getattr(encoder, "mask_check", True):
        skipped = padded & ~(padded[:, :-1] & ~padded[:, 1:]).any()
        given = given.masked_fill(skipped, -torch.inf) if given.is_floating_point() else given
    else:  # torch takes the tokens to be at the start.
        given = skipped = torch.arange(src.shape[1], device=src.device) >= (~padded).sum(1, keepdim=True)
    for layer in encoder.layers:
        src = layer(src, src_mask=None, is_causal=bool(is_causal), src_key_padding_mask=given)
    src = src.masked_fill(skipped[..., None], 0)
    return src if encoder.norm is None else encoder.norm(src)


def zeros_for_padding(scope: patches.Scope) -> Any:
    """A context in which an encoder gives those zeros also where a trace or a mode keeps torch from that path."""
    return patches.wrap(nn.TransformerEncoder, "forward", _forward, scope, "Its path for inference cannot be traced.")


def with_zeros_for_padding(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The same for an encoder's forward that was looked up before that context."""
    own = isinstance(forward, MethodType) and forward.__func__ is _PLAIN
    return partial(_forward, _PLAIN, forward.__self__) if own else forward  # type: ignore[attr-defined]
