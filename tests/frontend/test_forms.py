"""A head in chunks, matrices in shards, and offloading, against plain PyTorch."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import planner
from planner.capture.forms import splittable
from planner.capture.heads import find_heads
from planner.capture.indices import IndexCheck
from planner.frontend import guarded_graph
from planner.frontend.api import target_to_estimate
from planner.runtime.emit import emit
from planner.runtime.emitted import EmittedJob
from planner.spec.profile import GraphRewrite
from planner.worker.devices import Device
from planner.worker.offload import Offloader
from tests.support import tiny, zoo
from tests.support.parity import adamw, assert_same, compare, hand_plan, sgd

SHARDS = {"embed.weight": (0, 1, 6, tiny.VOCAB), "blocks.1.weight": (0, 3, tiny.WIDTH)}
FORMS = {
    "chunks": GraphRewrite(chunk_loss=True),
    "shards": GraphRewrite(split=SHARDS),
    "both": GraphRewrite(chunk_loss=True, split=SHARDS),
}
GROUPS = {
    "chunks": [["w0", "w1"], ["w2"]],
    "shards": [["w0"], ["w1"], ["w2"], ["w1"], ["w0"]],
    "both": [["w0"], ["w1"], ["w2"]] * 3,
}


@pytest.fixture(autouse=True)
def _leave_logits_behind(monkeypatch):
    monkeypatch.setattr(guarded_graph, "_SMALL_OUTPUTS_BYTES", 0)
    monkeypatch.setattr(guarded_graph, "_TINY_OUTPUT_BYTES", 8)


def everything(model, optimizer):
    """Trains, clips, reads the logits late and trains through them, evaluates, and calls without labels."""
    seen = tiny.train(model, optimizer, seeds=range(2))
    output = model(**tiny.words(3))
    (output["loss"] + output["logits"].square().mean()).backward()
    seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    optimizer.step()
    model.embed.weight.data[3] += 1
    with torch.no_grad():
        seen += [model(**tiny.words(4)), model(tiny.words(5)["ids"])]
    return seen


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_as_plain_pytorch_does(cluster, form):
    plan = tiny.language_plan(cluster(), GROUPS[form], form=FORMS[form], defer=1 if form == "shards" else None)
    _, notes = compare(tiny.language(), everything, cluster(), plan=plan, optimizer=adamw)
    assert not notes


def test_shards_survive_a_fault_and_a_checkpoint(cluster, workers, tmp_path):
    def loop(model, optimizer, pipe=None):
        losses = tiny.train(model, optimizer, seeds=[0])
        if pipe:
            pipe.save(tmp_path)
            tiny.train(model, optimizer, seeds=[7])
            pipe.load(tmp_path)
            workers[1].child.kill()
        return losses + tiny.train(model, optimizer, seeds=[1])

    model, plain = tiny.language(), tiny.language()
    optimizer, plan = adamw(model.parameters()), tiny.language_plan(cluster(), form=FORMS["both"])
    with (
        pytest.warns(planner.PlannerWarning, match="No work was lost"),
        planner.parallelize(model, optimizer, cluster(), plan=plan) as pipe,
    ):
        assert_same(loop(model, optimizer, pipe), loop(plain, adamw(plain.parameters())))
    assert_same(model.state_dict(), plain.state_dict())


def test_an_optimizer_that_needs_whole_matrices_steps_on_the_driver(cluster):
    plan = tiny.language_plan(cluster(), form=FORMS["shards"])
    _, notes = compare(tiny.language(), tiny.train, cluster(), plan=plan, optimizer=torch.optim.Adafactor)
    assert "needs blocks.1.weight whole" in notes[0]


@pytest.mark.parametrize("wrong", ["ids", "labels"])
def test_a_word_out_of_range_raises_under_shards(cluster, wrong):
    model, batch = tiny.language(), tiny.words(0)
    batch[wrong] = torch.full_like(batch[wrong], tiny.VOCAB)
    plan = tiny.language_plan(cluster(), form=FORMS["both"])
    with planner.parallelize(model, sgd(model.parameters()), cluster(), plan=plan):
        model(**tiny.words(0))
        with mock.patch.object(IndexCheck, "run"), pytest.raises(planner.WorkerError, match="IndexError"):
            model(**batch)["loss"].item()


def test_an_emitted_folder_runs_shards(cluster, tmp_path):
    model, plain, batch = tiny.language(), tiny.language(), tiny.words(0)
    emit(
        model,
        (),
        batch,
        tiny.language_plan(cluster(), form=FORMS["both"]),
        tmp_path,
        optimizer=adamw(model.parameters()),
    )
    exec((tmp_path / "stage_2.py").read_text(), {})
    with EmittedJob(tmp_path, cluster()) as job:
        for expected in tiny.train(plain, adamw(plain.parameters()), seeds=[0, 0]):
            (loss := job.loss(batch)).backward()
            job.step()
            assert_same(loss.item(), expected)


@pytest.mark.parametrize("name", ["gpt2", "lora"])
def test_the_solver_takes_all_three_for_a_real_model(cluster, name):
    case = zoo.CASES[name]
    batches = [case.batch(2, 6) for _ in range(2)]

    def loop(model, optimizer):
        for batch in batches:
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()

    model = case.build().double().eval()
    options = {"chunk_loss": True, "split": True, "offload": True, "microbatch_size": 2, "time_limit": 2}
    pipe, _ = compare(model, loop, cluster(1), tolerance=1e-5, **options)
    assert all(words in str(pipe.plan) for words in ("in chunks", "Split:", "Offloaded:"))


def test_resting_weights_can_be_written_to_and_thawed(cluster):
    def loop(model, optimizer):
        model.requires_grad_(False).blocks[0].requires_grad_()
        losses = tiny.train(model, optimizer, seeds=[0, 1])
        model.blocks[2].weight.data.mul_(2)
        losses += tiny.train(model, optimizer, seeds=[2])
        model.requires_grad_()
        return losses + tiny.train(model, optimizer, seeds=[3, 4])

    plan = tiny.language_plan(cluster(), offloaded={"w0": 1, "w1": 0.5, "w2": 1}, recompute=True)
    compare(tiny.language(), loop, cluster(), plan=plan, optimizer=adamw)


def test_resting_state_survives_a_step_that_moves_a_value_to_another_name(tmp_path):
    offloader = Offloader(Device(torch.device("cpu")), tmp_path)
    before = offloader.offload_state({"now": torch.ones(2), "last": torch.zeros(2)}, {})
    stepped = {"now": torch.full([2], 2.0), "last": offloader.fetch_state(before)["now"]}
    assert_same(offloader.offload_state(stepped, before), {"now": torch.full([2], 2.0), "last": torch.ones(2)})


LOSSES = {
    "words second": (lambda z, y: F.cross_entropy(z.transpose(1, 2), y), True),
    "capped and shifted": (
        lambda z, y: F.cross_entropy((z / 2).tanh()[:, 1:].reshape(-1, 4), y[:, 1:].reshape(-1)),
        True,
    ),
    "smoothed": (lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten(), label_smoothing=0.1), False),
    "with a second loss": (lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten()) + z.square().mean(), False),
    "of some words": (lambda z, y: F.cross_entropy(z[..., :3].flatten(0, 1), y.flatten()), False),
    "written to": (lambda z, y: F.cross_entropy(z.mul_(2).flatten(0, 1), y.flatten()), False),
    "over the positions": (lambda z, y: F.cross_entropy(z, y[:, :4]), False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_only_a_known_way_from_head_to_loss_is_rewritten(cluster, name):
    loss, known = LOSSES[name]
    model, batch = (
        tiny.Custom(lambda self, x, y: loss(self.chain(x), y)),
        (tiny.numbers(3, 5, 4), torch.arange(15).view(3, 5) % 3),
    )
    division = target_to_estimate(model, batch, {}, sgd(model.parameters())).captured.chain.division
    assert len(list(find_heads(division))) == known
    assert len(splittable(division)) == 3
    if known:
        plan = hand_plan(
            model, batch, cluster(), tiny.CHAIN, form=GraphRewrite(chunk_loss=True, split={"c.weight": (0, 2, 4)})
        )
        compare(model, lambda model, _: model(*batch).backward(), cluster(), plan=plan)


def test_a_head_is_chunked_under_an_autocast_inside_the_forward(cluster):
    """That is where accelerate puts it."""

    def forward(self, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(self.chain(x).float().flatten(0, 1), y.flatten())

    model, batch = tiny.Custom(forward).float(), (tiny.numbers(4, 5, 4).float(), torch.arange(20).view(4, 5) % 3)
    assert list(find_heads(target_to_estimate(model, batch, {}, sgd(model.parameters())).captured.chain.division))
    plan = hand_plan(model, batch, cluster(), tiny.CHAIN, form=GraphRewrite(chunk_loss=True), microbatch_size=4)
    compare(model, lambda model, _: (loss := model(*batch), loss.backward())[0], cluster(), plan=plan, tolerance=2e-3)


def test_any_other_use_of_a_split_matrix_gets_it_whole(cluster):
    def forward(self, x, odd):
        return self.chain(x @ self.c.weight.sin() if odd else x).square().mean()

    def loop(model, optimizer):
        for odd in itertools.islice(itertools.cycle([False, True]), 3):
            model(tiny.numbers(4, 4), odd).backward()
            optimizer.step()

    model = tiny.Custom(forward)
    plan = hand_plan(
        model, (tiny.numbers(4, 4), False), cluster(), tiny.CHAIN, form=GraphRewrite(split={"c.weight": (0, 2, 4)})
    )
    compare(model, loop, cluster(), plan=plan)
