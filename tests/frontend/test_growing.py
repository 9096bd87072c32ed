"""Calls that are larger than the one that the plan was made for."""

from unittest import mock

import pytest
import torch
from torch import nn

import planner
from planner import InfeasibleError
from planner.driver.dispatch import Dispatcher
from tests.support import zoo
from tests.support.parity import adamw, assert_same, compare, grads, hand_plan, tight
from tests.support.tiny import numbers

WIDTH, BLOCKS = 8, 6


class Deep(nn.Module):
    """Each block saves several times its input, and two share a weight."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(BLOCKS))
        self.blocks[2].weight = self.blocks[0].weight
        self.dropout = nn.Dropout(dropout)
        self.double()

    def forward(self, x):
        for block in self.blocks:
            x = x + self.dropout(block(x).repeat(1, 1, 8).tanh().unflatten(-1, (8, WIDTH)).mean(-2))
        return x.square().mean()


def row(length, rows=1):
    return numbers(rows, length, WIDTH, seed=length)


def steps(*lengths_of_each):
    """A loop that accumulates over rows of these lengths, and reads no loss before the step."""

    def loop(model, optimizer):
        losses = []
        for lengths in lengths_of_each:
            optimizer.zero_grad()
            for length in lengths:
                losses.append(model(row(length)))
                losses[-1].backward()
            optimizer.step()
        return [loss.item() for loss in losses]

    return loop


@pytest.fixture
def recomputed():
    """How many layers each stage of each call was told to recompute."""
    counts, plain = [], Dispatcher._recomputed
    with mock.patch.object(Dispatcher, "_recomputed", lambda *args: counts.append(plain(*args)) or counts[-1]):
        yield counts


def replans(told):
    return any("planned again" in message for message in told)


@pytest.mark.parametrize(
    ("groups", "fields"), [([["w0"]], {}), ([["w0", "w1"]], {}), ([["w0"], ["w1"], ["w0"]], {"defer": 1})]
)
def test_layers_recompute_with_the_same_draws(cluster, groups, fields):
    def gradients(**recomputing):
        model = Deep(dropout=0.3)
        plan = hand_plan(model, (row(5, rows=4),), cluster(), groups, microbatch_size=1, **fields, **recomputing)
        with planner.parallelize(model, adamw(model.parameters()), cluster(), plan=plan):
            (loss := model(x := row(5, rows=4).requires_grad_())).backward()
            return loss.item(), x.grad, grads(model)

    assert_same(gradients(recompute=True, recomputed_layers=4), gradients(), 1e-13)


def test_no_more_layers_recompute_than_each_call_needs(cluster, recomputed):
    plan = tight(hand_plan(Deep(), (row(100),), cluster(), [["w0"]], microbatch_size=1))
    _, told = compare(Deep(), steps([100], [150], [250], [100]), cluster(), plan=plan)
    assert recomputed[0] == recomputed[3] == 0 < recomputed[1] < recomputed[2] < BLOCKS
    assert any("with recomputation" in message for message in told) and not replans(told)


def test_a_long_row_amid_overlapping_calls_gets_a_new_plan_unless_none_holds_it(cluster):
    def loop(model, optimizer, refuses=True):
        losses = steps([100, 120], [110, 3000, 90, 3300, 100])(model, optimizer)
        model(row(50)).backward()
        if refuses:
            with pytest.raises(InfeasibleError, match=r"would need .* on w\d, which offers .* no other plan .* give"):
                model(row(9000))
        optimizer.step()
        return losses + steps([100, 3100])(model, optimizer)

    options = {"optimizer": adamw, "max_replicas": 1, "plain_loop": lambda *pair: loop(*pair, refuses=False)}
    pipe, told = compare(Deep(), loop, cluster(memory="7MB"), **options)
    assert replans(told) and len(pipe.plan.devices) > 1


def test_the_plan_after_a_fault_holds_the_longest_row_so_far(cluster, workers):
    """For the first row alone, the survivors' plan would have one stage, which could not replay the long one."""

    def loop(model, optimizer, kill=workers[2].kill):
        losses = steps([20], [130])(model, optimizer)
        optimizer.zero_grad()
        model(row(130)).backward()
        kill()
        optimizer.step()
        return losses + steps([130])(model, optimizer)

    plan = hand_plan(Deep(), (row(20),), cluster(), [["w0"], ["w1"], ["w2"]], microbatch_size=1)
    plan = tight(plan, 3.73)
    machines = cluster() | {"default_link": {"bandwidth": "1Gbit/s", "latency": "0.1ms"}}
    pipe, told = compare(Deep(), loop, machines, plan=plan, timeout=2, plain_loop=lambda *pair: loop(*pair, lambda: 0))
    assert len(pipe.plan.devices) == 2 and not replans(told)


def test_a_call_that_waits_for_its_backward_outlives_a_new_plan(cluster):
    def loop(model, optimizer):
        (model(row(20)) + model(row(400))).backward()
        optimizer.step()

    plan = tight(hand_plan(Deep(), (row(20),), cluster(), [["w0"], ["w1"]], microbatch_size=1))
    assert replans(compare(Deep(), loop, cluster(), plan=plan)[1])


def test_an_evaluation_and_a_generation_outgrow_a_plan_for_training(cluster):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = zoo.hf("LlamaForCausalLM", "LlamaConfig", vocab_size=zoo.VOCAB, eos_token_id=None, **sizes)().double()
    ids = torch.randint(3, zoo.VOCAB, (1, 600))
    short = {"input_ids": ids[:, :4], "labels": ids[:, :4], "use_cache": False}

    def loop(model, optimizer):
        model(**short).loss.backward()
        with torch.no_grad():
            loss = model.eval()(input_ids=ids[:, :100], labels=ids[:, :100], use_cache=False).loss
        tokens = model.generate(ids, max_new_tokens=3, do_sample=False, pad_token_id=0)
        model.train()(**short).loss.backward()
        optimizer.step()
        return loss, tokens

    plan = tight(hand_plan(model, short, cluster(), [["w0"], ["w1"]], microbatch_size=1), 1.5)
    assert replans(compare(model, loop, cluster(), plan=plan, tolerance=1e-6)[1])
