"""What the other tests take on trust of the emulated cards."""

from tests.support.emulated_gpu import peaks

MIB = 2**20
SHARING = """
import os, subprocess, sys, pytest, torch

def take(mebibytes, card=0):
    return torch.empty(mebibytes * 2**20, dtype=torch.uint8, device=card)

def free():
    return torch.cuda.mem_get_info()[0] / 2**20

take(40)
assert (torch.cuda.memory_allocated(), free()) == (0, 24)
other = "import torch; x = torch.empty(20 * 2**20, dtype=torch.uint8, device=0); print(flush=True); input()"
with subprocess.Popen([sys.executable, "-c", other], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
    process.stdout.readline()
    assert free() == 4
    pytest.raises(torch.OutOfMemoryError, take, 45)
    process.kill()
assert free() == 24
torch.cuda.empty_cache()
assert (free(), torch.cuda.max_memory_reserved()) == (64, 40 * 2**20)
torch.cuda.reset_peak_memory_stats()
assert torch.cuda.max_memory_reserved() == 0

torch.cuda.set_per_process_memory_fraction(10.5 * 2**20 / torch.cuda.mem_get_info()[1], 0)
kept = take(10), take(30, card=1)
pytest.raises(torch.OutOfMemoryError, take, 1)
with pytest.raises(RuntimeError, match="same device"):
    kept[0][:2] + kept[1][:2]
print(os.getpid(), process.pid)
"""


def test_processes_share_a_card_and_their_peaks_outlast_them(machine, python_on):
    env = machine("8.6:64,6.1:32")
    one, other = map(int, python_on(env, "-c", SHARING).split())
    assert peaks(env) == {one: [40 * MIB, 30 * MIB], other: [20 * MIB, 0]}


KERNELS = """
import copy, itertools, torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

def attention(device, dtype, heads, mask, dropout=0.0):
    torch.manual_seed(0)
    given = [torch.randn(2, count, 200, 8).to(device, dtype).requires_grad_() for count in (4, heads, heads)]
    bias = torch.randn(200, 200).to(device, dtype).requires_grad_()
    masks = {"causal": None, "boolean": bias > 0, "learned": bias}
    output = attend(*given, masks[mask], dropout, is_causal=mask == "causal", enable_gqa=heads < 4)
    grads = torch.autograd.grad(output.sum(), [*given, bias][: 3 + (mask == "learned")])
    if dropout:  # The output is linear in the values, if the backward drops what the forward did.
        torch.testing.assert_close((grads[2] * given[2]).sum(), output.sum(), rtol=1e-3, atol=0)
    return [each.cpu() for each in (output, *grads)]

cases = itertools.product([0, 1], [torch.float32, torch.bfloat16], [4, 2], ["causal", "boolean", "learned"])
for card, dtype, heads, mask in cases:
    torch.cuda.set_device(card)
    torch.cuda.reset_peak_memory_stats()
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    actual, expected = (attention(device, dtype, heads, mask) for device in (card, "cpu"))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    flash = (card, dtype, mask) == (0, torch.bfloat16, "causal")
    efficient = heads == 4 and (card, dtype) != (1, torch.bfloat16)
    if mask != "learned":  # Whose gradient is as large as the scores.
        assert (torch.cuda.max_memory_allocated() < 2 * 4 * 200 * 200 * 4) == (flash or efficient), (card, dtype, heads)
attention(0, torch.float32, 4, "boolean", dropout=0.5)

for layer in nn.LSTM(4, 5, 2), nn.GRU(4, 5, 2), nn.GRU(4, 5, bias=False), nn.Conv2d(4, 4, 3, groups=4):
    x, results = torch.randn(4, 4, 4)[0 if isinstance(layer, nn.RNNBase) else ...], []
    for own in layer, copy.deepcopy(layer).cuda():
        output = own(x.to(next(own.parameters())))[0]
        results.append([output, *torch.autograd.grad(output.square().sum(), list(own.parameters()))])
    torch.testing.assert_close(*results, check_device=False)
"""


def test_fused_kernels_give_the_cpus_values_and_attention_keeps_no_scores_where_cuda_keeps_none(python_on):
    python_on("8.6:64,6.1:64", "-c", KERNELS)


def test_a_process_sees_the_cards_that_cuda_visible_devices_names(machine, python_on):
    env, script = machine("8.6:64,6.1:32"), "import torch; print(torch.cuda.device_count())"
    assert python_on(env | {"CUDA_VISIBLE_DEVICES": ""}, "-c", script) == "0\n"
    assert python_on(env | {"CUDA_VISIBLE_DEVICES": "1"}, "-c", f"{script}; torch.ones(2, device=0)") == "1\n"
    assert list(peaks(env).values()) == [[0, 8]]
