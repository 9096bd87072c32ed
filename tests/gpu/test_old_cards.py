"""Kernels that suit one card only: those from the hub, and TRL's loss in bf16."""

import json

import pytest

pytest.importorskip("kernels")

HUB = """
import sys, kernels, torch, transformers
from torch import nn
from transformers.models.llama.modeling_llama import rotate_half

loaded = []

class ForThisCard(nn.Module):
    \"\"\"Like a compiled kernel, it cannot be traced.\"\"\"
    can_torch_compile = True

def kernel(name):
    def norm(self, hidden_states):
        hidden_states.cpu().detach().numpy()
        return type(self).forward(self, hidden_states)

    def silu(self, input):
        input.cpu().detach().numpy()
        return nn.functional.silu(input)

    def rotary(self, q, k, cos, sin, unsqueeze_dim=1):
        q.cpu().detach().numpy()
        return [x * cos[:, None] + rotate_half(x) * sin[:, None] for x in (q, k)]

    forward = {"LigerRMSNorm": norm, "Silu": silu}.get(name, rotary)
    return type(name, (ForThisCard,), {"forward": forward})

kernels.LayerRepository.load = lambda repository: loaded.append(repository) or kernel(repository.layer_name)

def train(model, optimizer, device="cuda"):
    tokens, losses = torch.randint(64, (2, 6), generator=torch.Generator().manual_seed(0)).to(device), []
    for _ in range(2):
        model.train()(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            losses.append(model.eval()(input_ids=tokens, labels=tokens).loss.item())
    return losses

model = transformers.AutoModelForCausalLM.from_pretrained("model", device_map={"": 0})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
swapped = len(loaded)
if sys.argv[1:] == ["parallelize"]:
    import planner
    planner.parallelize(model, optimizer, "cluster.json", stages=2, microbatch_size=2)
print([swapped, train(model, optimizer), len(loaded) - swapped])
"""
LOSS = """
import json, warnings, planner, torch
from trl.kernels import ChunkedLogProbFunction

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(16, 16), torch.nn.Linear(16, 64, bias=False)

    def forward(self, x, labels):
        return -ChunkedLogProbFunction.apply(self.body(x), self.head.weight, None, labels, 1.0, 32)[0].sum()

model, x, labels = Model().bfloat16(), torch.randn(4, 16).bfloat16(), torch.arange(4)
devices = [{"name": "new", "device": "cuda:0"}, {"name": "old", "device": "cuda:1"}]
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with warnings.catch_warnings(record=True) as told:
    profile = planner.profile(model, (x, labels), None, {"devices": devices}, optimizer=optimizer, microbatch_size=2)
try:
    planner.solve(profile, {"devices": devices[1:]})
except planner.InfeasibleError as error:
    plan = planner.solve(profile, {"devices": devices}, stages=2)
    print(json.dumps([plan.devices, [str(each.message) for each in told], str(error)]))
"""
CRASH = """
import pathlib, torch
from tests.support import failing_kernels
from tests.support.parity import compare
from tests.support.tiny import Custom, numbers

def loop(model, optimizer):
    model(numbers(4, 4)).square().sum().backward()
    optimizer.step()

pathlib.Path("cuda:1").write_text("abort")
model = Custom(lambda m, x: failing_kernels.picky(m.c(m.b(m.a(x))), "."))
devices = [{"name": "new", "device": "cuda:0"}, {"name": "old", "device": "cuda:1"}]
pipe, told = compare(model, loop, {"devices": devices}, stages=2, microbatch_size=2)
print(pipe.plan.devices, told)
"""


def save_a_llama(folder):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).save_pretrained(folder)


def test_kernels_from_the_hub_break_no_capture_and_reach_no_worker(machine, python_on, tmp_path):
    save_a_llama(tmp_path / "model")
    (tmp_path / "train.py").write_text(HUB)
    devices = [{"name": f"gpu{index}", "device": f"cuda:{index}"} for index in range(2)]
    (tmp_path / "cluster.json").write_text(json.dumps({"devices": devices}))
    env = machine("8.6:512,6.1:512") | {"USE_HUB_KERNELS": "1", "HF_HUB_OFFLINE": "1"}
    launch = "-m", "planner", "launch", "--stages", "2", "--microbatch-size", "2"
    plain, wrapped, launched = (
        json.loads(python_on(env, *command).splitlines()[-1])
        for command in (["train.py"], ["train.py", "parallelize"], [*launch, "train.py"])
    )
    assert plain[0] > 0 and wrapped[0] > 0 and wrapped[2] == 0
    assert (launched[0], launched[2]) == (0, 0)
    assert wrapped[1] == pytest.approx(plain[1], rel=1e-5) and launched[1] == pytest.approx(plain[1], rel=1e-5)


def test_a_card_that_cannot_run_trls_loss_in_bf16_gets_the_other_layers(python_on):
    pytest.importorskip("trl")
    devices, told, error = json.loads(python_on("8.6:512,6.1:512", "-c", LOSS).splitlines()[-1])
    words = "only supported for CUDA devices with compute capability 8.0"
    assert devices == ["old", "new"]
    assert [words in each for each in told if "old cannot run layer" in each] == [True]
    assert "On old: RuntimeError" in error and words in error


def test_so_does_one_on_which_a_kernel_ends_the_process(python_on):
    said = python_on("8.6:512,6.1:512", "-c", CRASH)
    assert said.startswith("('old', 'new')") and "old cannot run layer c" in said and "ended by signal 9" in said
