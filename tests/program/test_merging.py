"""A merged stage against the same stage for each call."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from examples.gpt.model import GPT
from planner.frontend.api import target_to_estimate
from planner.profiling.merged import ready_to_merge
from planner.program.batch import Batch, PrePostGraph
from planner.program.interpret import Draws, Interpreter
from planner.program.merging import merge_calls, of_call
from tests.support import tiny, zoo
from tests.support.parity import assert_same, sgd

CALLS = 3


def merged_against_alone(model, batch):
    """Compare results and gradients over two stages. Returns how often each operator is in the merged ones."""
    captured = target_to_estimate(model, (), batch(0), sgd(model.parameters())).captured
    chain = captured.chain
    program = ready_to_merge(chain.program([chain.cuts[len(chain.cuts) // 2].position]), chain.trace)
    tensors, cpu = dict(model.named_parameters()) | dict(model.named_buffers()), torch.device("cpu")
    known = {name: tensors[key] for stage in program.stages for name, key in stage.weights.items()}
    known |= chain.trace.constants

    def run(stages, values, draws):
        for stage in stages:
            values = values | Interpreter(stage.graph, cpu).run(known | values, draws)
        return {name: values[name] for stage in stages for name in stage.results}

    feeds, expected, pre_post = {}, {}, PrePostGraph(program, chain.trace.constants, cpu)
    for call in range(CALLS):
        values = pre_post.start(list(batch(call).values()), captured.symbols, tensors.get)
        whole = Batch(program, values, captured.symbols, [program.interface.rows(captured.symbols)])
        own = {name: whole.feed(name, 0) for stage in program.stages for name in stage.feeds}
        feeds |= {of_call(name, call): value for name, value in own.items()}
        expected |= {of_call(name, call): value for name, value in run(program.stages, own, Draws(call, 0)).items()}
    stages = [merge_calls(stage, CALLS) for stage in program.stages]
    actual = run(stages, feeds, Draws(0, 0, tuple(range(CALLS))))
    assert_same(actual, expected, 1e-6)

    def gradients(results):
        roots = [results[name] for name in expected if expected[name].requires_grad]
        total = sum((at + 1) * root.sin().sum() for at, root in enumerate(roots))
        return torch.autograd.grad(total, list(model.parameters()), allow_unused=True)

    assert_same(gradients(actual), gradients(expected), 1e-6)
    return Counter(node.op.split(".")[1] for stage in stages for node in stage.graph.nodes)


def tokens(seed, *names):
    ids = torch.randint(3, 11, (1, 6), generator=torch.Generator().manual_seed(seed))
    return dict.fromkeys(names, ids)


def test_a_gpt_runs_each_operator_once():
    counts = merged_against_alone(GPT(8, 1).double(), lambda seed: tokens(seed, "tokens", "targets"))
    once = {"linear": 5, "layer_norm": 3, "scaled_dot_product_attention": 1, "gelu": 1, "stacked_cross_entropy": 1}
    assert {name: counts[name] for name in once} == once


@pytest.mark.parametrize("name", ["Llama", "GPT2"])
def test_padded_rows_and_dropout_in_a_librarys_model(name):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    head = "LlamaForCausalLM" if name == "Llama" else "GPT2LMHeadModel"
    model = zoo.hf(head, f"{name}Config", vocab_size=11, use_cache=False, **sizes)().double().train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.2

    def batch(seed):
        return tokens(seed, "input_ids", "labels") | {"attention_mask": (torch.arange(6) < 5 - seed)[None].long()}

    counts = merged_against_alone(model, batch)
    assert counts["linear"] + counts["addmm"] == (8 if name == "Llama" else 5)


def _mixes_rows(self, x):
    hidden = self.a(x)
    hidden = (hidden - hidden.mean(0)) / hidden.std() + hidden.softmax(0) + hidden.flip(0).cumsum(0) * hidden.sum()
    return self.c(self.b(hidden.T @ hidden)).permute(-1, 0).sum(dim=(0, 1))


def _writes(self, x):
    hidden = self.a(x)
    copy = hidden[:, ::2].contiguous().mul_(2)
    early, changed = hidden.tanh(), self.b(hidden)
    changed[:, 0] = 1
    return self.c(changed + early).sum() + copy.sum() + hidden[hidden > 0].sum()


def _draws_in_another_layout(self, x):
    hidden = F.dropout(F.dropout(self.a(x).T, 0.3).tanh() * self.b(x).T, 0.3)
    return self.c(hidden.T + torch.randn(4, dtype=x.dtype)).mean()


def _reads_by_strides(self, x):
    return self.c(self.b(self.a(x).as_strided((2, 4), (1, 1), 1))).sum()


def _broadcasts(self, x):
    first, second = self.a(x).chunk(2, -1)
    table = torch.cat([first, self.b.weight[:3, :2]], 1)[:, None] * second[0, :1] * x.sum(-1).float()[:, None]
    return self.c(table.expand(2, 3, 3, 4) * self.b.bias.type_as(table)).mean() + (first.float() * x[0, 0]).sum()


@pytest.mark.parametrize("forward", [_mixes_rows, _writes, _draws_in_another_layout, _reads_by_strides, _broadcasts])
def test_calls_stay_apart_whatever_a_model_does_within_one(forward):
    model = tiny.Custom(lambda self, x: forward(self, x[0])).cpu()
    counts = merged_against_alone(model, lambda seed: {"x": tiny.numbers(1, 3, 4, seed=seed).cpu()})
    assert ("stack_calls" in counts) == (forward is not _reads_by_strides)
