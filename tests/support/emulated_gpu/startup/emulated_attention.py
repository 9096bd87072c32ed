"""CUDA's fused attention kernels, between which device.cpp chooses. No matrix of scores is ever on the card."""

import math

import torch
from emulated_kernels import aten, library, unseen


class Attention:
    """One call, on the host in float32."""

    def __init__(self, query, key, value, bias, dropout, causal, scale):
        self.query, self.key, self.value = (each.cpu().float() for each in (query, key, value))
        self.bias = None if bias is None else bias.cpu().float()
        self.dropout, self.causal, self.scale = dropout, causal, query.shape[-1] ** -0.5 if scale is None else scale
        self.group = query.shape[1] // key.shape[1]
        self.key, self.value = (each.repeat_interleave(self.group, 1) for each in (self.key, self.value))
        self.fused = not dropout and query.shape[-1] == value.shape[-1]
        """Whether the CPU's own fused kernel can do it."""

    def forward(self, seed):
        if self.fused:
            return aten._scaled_dot_product_flash_attention_for_cpu(
                self.query, self.key, self.value, 0.0, self.causal, attn_mask=self.bias, scale=self.scale
            )
        weights, kept, log_sums = self._weights(seed)
        return (weights * kept) @ self.value, log_sums

    def backward(self, grad, out, log_sums, seed, with_bias):
        grad, out, log_sums = grad.cpu().float(), out.cpu().float(), log_sums.cpu()[..., : out.shape[2]]
        scores = None
        if self.fused and not with_bias:
            given = grad, self.query, self.key, self.value, out, log_sums, 0.0, self.causal
            query, *shared = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *given, attn_mask=self.bias, scale=self.scale
            )
        else:
            weights, kept, _ = self._weights(seed)
            scores = aten._softmax_backward_data(grad @ self.value.mT * kept, weights, -1, torch.float32)
            query = scores @ self.key * self.scale
            shared = scores.mT @ self.query * self.scale, (weights * kept).mT @ grad
        return query, *(each.unflatten(1, (-1, self.group)).sum(2) for each in shared), scores

    def _weights(self, seed):
        scores = self.query @ self.key.mT * self.scale + (0 if self.bias is None else self.bias)
        if self.causal:
            scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
        draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
        return aten._safe_softmax(scores, -1), (draws >= self.dropout) / (1 - self.dropout), scores.logsumexp(-1)


def draw_seed(dropout, device):
    return torch.randint(2**62, (), device=device).cpu() if dropout else torch.zeros((), dtype=torch.long)


def like(tensor, values):
    return torch.empty_like(tensor).copy_(values)


def by_position(values, tensor):
    """`values` on the card of `tensor`, with the heads of each position side by side."""
    return values.transpose(1, 2).contiguous().to(tensor).transpose(1, 2)


@unseen()
def flash(query, key, value, dropout=0.0, causal=False, return_debug_mask=False, *, scale=None):
    seed = draw_seed(dropout, query.device)
    out, log_sums = Attention(query, key, value, None, dropout, causal, scale).forward(seed)
    state = seed.repeat(2).to(query.device, torch.uint64)
    sizes, unused = (query.shape[2], key.shape[2]), (state.new_zeros(()), query.new_empty(0))
    return like(query, out), log_sums.contiguous().to(query.device), None, None, *sizes, state, *unused


@unseen()
def flash_backward(grad, query, key, value, out, log_sums, *rest, scale=None):
    *_, dropout, causal, state, _ = rest
    attention = Attention(query, key, value, None, dropout, causal, scale)
    return tuple(map(like, (query, key, value), attention.backward(grad, out, log_sums, state[0].item(), False)))


@unseen()
def efficient(query, key, value, bias, with_log_sums, dropout=0.0, causal=False, *, scale=None):
    seed = draw_seed(dropout, query.device)
    out, log_sums = Attention(query, key, value, bias, dropout, causal, scale).forward(seed)
    log_sums = torch.nn.functional.pad(log_sums, (0, -query.shape[2] % 32)) if with_log_sums else log_sums[..., :0]
    return by_position(out, query), log_sums.contiguous().to(query.device), seed, torch.zeros_like(seed)


@unseen()
def efficient_backward(
    grad, query, key, value, bias, out, log_sums, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    with_bias = bias is not None and wanted[3]
    attention = Attention(query, key, value, bias, dropout, causal, scale)
    *grads, scores = attention.backward(grad, out, log_sums, seed, with_bias)
    return *(by_position(each, query) for each in grads), scores.to(bias) if with_bias else None


def install():
    library.impl("_scaled_dot_product_flash_attention", flash)
    library.impl("_scaled_dot_product_flash_attention_backward", flash_backward)
    library.impl("_scaled_dot_product_efficient_attention", efficient)
    library.impl("_scaled_dot_product_efficient_attention_backward", efficient_backward)
