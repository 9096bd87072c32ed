"""A call that moves data between its rows trains as in plain PyTorch, whatever the plan's micro-batch size."""

import pytest
import torch

from tests.support.parity import compare, hand_plan
from tests.support.tiny import Custom, numbers


def with_images(m, x, slots=None, images=None):
    text = m.a(x)
    if images is not None:
        text = text.masked_scatter(slots[..., None], m.b(images))
    return m.c(m.b(text).tanh())


def pictures(counts):
    slots = torch.arange(3) < torch.tensor(counts)[:, None]
    return numbers(len(counts), 3, 4), slots, numbers(sum(counts), 4, seed=1)


def over_edges(m, x, source, target):
    nodes = m.a(x)
    return m.c(nodes.index_add(0, target, m.b(nodes[source])).tanh())


def edges(source, target):
    return numbers(4, 4), torch.tensor(source), torch.tensor(target)


def training(batches):
    def loop(model, optimizer):
        for batch in batches:
            optimizer.zero_grad()
            model(*batch).square().mean().backward()
            optimizer.step()

    return loop


CALLS = {
    "masked_scatter": (with_images, [*map(pictures, [[1, 1, 1, 1], [3, 0, 0, 1], [0, 0, 2, 0], [0, 1, 0, 0]])]),
    "index": (
        over_edges,
        [edges([0, 1, 2, 3], [0, 1, 2, 3]), edges([3, 0, 0, 1], [0, 2, 3, 3]), edges([3, 0], [0, 2])],
    ),
}


@pytest.mark.parametrize("operator", CALLS)
def test_it_runs_whole_with_one_note(operator, cluster):
    forward, batches = CALLS[operator]
    _, notes = compare(Custom(forward), training(batches), cluster(), stages=2, microbatch_size=2)
    [note] = [note for note in notes if "runs whole" in note]
    assert f"`{operator}`" in note and ".py:" in note


def test_a_later_call_runs_whole_under_a_plan_with_micro_batches(cluster):
    text = (numbers(4, 3, 4),)
    plan = hand_plan(Custom(with_images), text, cluster(), [["w0"], ["w1"]], microbatch_size=2)
    batches = [text, pictures([2, 0, 0, 0]), text, pictures([0, 3, 0, 1])]
    pipe, notes = compare(Custom(with_images), training(batches), cluster(), plan=plan)
    assert pipe.plan.microbatch_size == 2
    assert sum("runs whole" in note for note in notes) == 1
