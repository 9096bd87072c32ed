"""An error comes where and as plain PyTorch raises it, and no loop trains on after one that came late."""

import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import planner
from planner.capture.indices import IndexCheck
from planner.frontend.planning import Planner
from planner.program.error_classes import also
from tests.support import tiny
from tests.support.device import ON_A_CARD
from tests.support.parity import adamw, assert_same, compare, grads, hand_plan

pytestmark = pytest.mark.skipif(ON_A_CARD, reason="the plain model would meet a device-side assert")


def bad_words(seed, name="labels", rows=2):
    batch = {key: value.clone() for key, value in tiny.words(seed, rows=rows).items()}
    batch[name][-1, 2] = tiny.VOCAB + 3
    return batch


def test_a_loop_that_skips_bad_batches_trains_as_in_plain_pytorch(same):
    def loop(model, optimizer):
        skipped, bad = [], {0: "ids", 2: "labels", 5: "ids", 7: "labels"}
        for index in range(9):
            rows = 2 + 4 * (index % 2)
            batch = bad_words(index, bad[index], rows) if index in bad else tiny.words(index, rows=rows)
            try:
                (model(**batch)["loss"] / 3).backward()
            except IndexError:
                skipped.append(index)
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        assert skipped == list(bad)

    same(loop)


def masked(labels):
    labels = labels.clone()
    labels[labels == 9] = -100
    return labels


USES = [
    lambda m, y, i: F.cross_entropy(y, masked(i + 7 * (i == 2))),
    lambda m, y, i: F.nll_loss(y, (i.float() / 2).long().view(-1, 1).flatten() * 2),
    lambda m, y, i: m.table(i).sum(),
    lambda m, y, i: m.bag(i[:, None]).sum(),
    lambda m, y, i: y.gather(1, i[:, None]).sum(),
    lambda m, y, i: y.scatter(1, i[:, None], 0.0).sum(),
    lambda m, y, i: m.table.weight.index_select(0, i).mul(y).sum(),
    lambda m, y, i: m.table.weight[-1 - i].mul(y).sum(),
    lambda m, y, i: (F.one_hot(i, 4) * y).sum(),
    lambda m, y, i: F.binary_cross_entropy(y[:, 0].sigmoid(), i.double() / 3),
]


class Indexing(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.table, self.bag = (
            nn.Linear(4, 4),
            nn.Linear(4, 4),
            nn.Embedding(4, 4),
            nn.EmbeddingBag(4, 4),
        )

    def forward(self, x, *indices):
        y = self.b(self.a(x).tanh())
        return sum(use(self, y, each) for use, each in zip(USES, indices, strict=True))


def test_each_kind_of_index_and_a_wrong_shape_raise_at_the_call_with_torchs_class(cluster):
    x, good, errors = torch.randn(4, 4, dtype=torch.float64), [torch.arange(4) for _ in USES], []

    def loop(model, _):
        model(x, *good).backward()
        calls = [(x, *good[:k], good[k] + 4, *good[k + 1 :]) for k in range(len(USES))]
        for arguments in [*calls, (x[:, :3], *good)]:
            with pytest.raises((IndexError, RuntimeError)) as caught:
                model(*arguments)
            errors.append(caught.value)
        model(x, *good).backward()

    model = Indexing().double()
    plan = hand_plan(model, (x, *good), cluster(2), [["w0"], ["w1"]], microbatch_size=4)
    compare(model, loop, cluster(2), plan=plan)
    plain, piped = errors[: len(USES) + 1], errors[len(USES) + 1 :]
    assert [isinstance(own, type(other)) for own, other in zip(piped, plain, strict=True)] == [True] * len(plain)
    assert all(isinstance(error, planner.WorkerError) and "test_errors.py" in str(error) for error in piped[:-1])
    assert isinstance(piped[-1], planner.CaptureError) and "cannot be multiplied" in str(piped[-1])


def test_a_batch_that_cannot_be_traced_leaves_the_statistics_that_plain_pytorch_has_by_then(cluster):
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Flatten(), nn.Linear(12, 4), nn.BatchNorm1d(4)
    model, x = nn.Sequential(*layers).double(), torch.randn(4, 2, 4, dtype=torch.float64)

    def loop(model, _):
        model(x).square().sum().backward()
        for bad, error in ((x[:1], ValueError), (x[:, :, :3], RuntimeError)):
            with pytest.raises(error):
                model(bad)
        model(x + 1).square().sum().backward()
        assert model[1].num_batches_tracked == 4

    compare(model, loop, cluster(2), plan=hand_plan(model, (x,), cluster(2), [["w0"], ["w1"]], microbatch_size=4))


def test_the_errors_of_a_worker_and_of_a_lack_of_memory_have_torchs_classes(cluster, chain_plan):
    model = tiny.language()
    with planner.parallelize(model, adamw(model.parameters()), cluster(), plan=chain_plan, overlap=False):
        model(**tiny.words(0, rows=2))
        with mock.patch.object(IndexCheck, "run"), pytest.raises(IndexError, match="w2 raised") as caught:
            model(**bad_words(0))
        copied = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copied, planner.WorkerError) and isinstance(copied, IndexError) and copied.device == "w2"
        no_room = mock.patch.object(Planner, "make_room", side_effect=planner.InfeasibleError("No plan holds it."))
        with no_room, pytest.raises(torch.OutOfMemoryError) as caught:
            model(**tiny.words(0, rows=2))
        assert isinstance(caught.value, planner.InfeasibleError)
    assert type(also(planner.WorkerError("A name that a worker sent."), "SystemExit")) is planner.WorkerError


@pytest.mark.parametrize("rows", [2, 6])
def test_a_late_error_names_its_call_and_ends_the_training_at_the_last_sound_step(rows, cluster, chain_plan, tmp_path):
    model, plain = tiny.language(), tiny.language()
    optimizer, batches = adamw(model.parameters()), [tiny.words(seed, rows=rows) for seed in range(3)]
    batches[1] = bad_words(1, rows=rows)
    tiny.train(plain, adamw(plain.parameters()), range(1))
    plain.zero_grad()
    (expected := plain(**batches[0])["loss"]).backward()
    pipe = planner.parallelize(model, optimizer, cluster(), plan=chain_plan, checkpoint=tmp_path / "kept")
    with pipe, mock.patch.object(IndexCheck, "run"):
        tiny.train(model, optimizer, range(1))
        optimizer.zero_grad()
        losses = []
        for batch in batches:
            losses.append(model(**batch)["loss"])
            losses[-1].backward()
        with pytest.raises(IndexError, match=r"(?s)Call 3 of the model, at .*test_errors.py.*out of bounds"):
            optimizer.step()
        with pytest.raises(planner.WorkerError, match="Call 3"):
            (losses[1] + 1).item()
        assert_same(losses[0], expected)
        with pytest.warns(planner.PlannerWarning, match="cannot go on"):
            for going_on in (optimizer.step, lambda: model(**batches[0]), lambda: model.head.weight.grad):
                with pytest.raises(planner.WorkerError, match=r"cannot go on.*overlap=False.*Call 3") as caught:
                    going_on()
                assert not isinstance(caught.value, IndexError)
    assert_same((grads(model), model.state_dict()), (grads(plain), plain.state_dict()))
    resumed = tiny.language()
    with planner.parallelize(resumed, adamw(resumed.parameters()), cluster(), plan=chain_plan) as pipe:
        assert pipe.load(tmp_path / "kept") == {"step": 1}
    assert_same(resumed.state_dict(), plain.state_dict())


@pytest.mark.parametrize("rows", [2, 6])
def test_a_loop_that_reads_each_loss_inside_its_try_goes_on_from_a_workers_error(rows, same):
    def loop(model, optimizer):
        seen = []
        for index in range(6):
            try:
                loss = model(**(bad_words if index in (1, 5) else tiny.words)(index, rows=rows))["loss"] / 3
                seen += [loss.item()] if index == 5 else []
                loss.backward()
                seen.append(loss.item())
            except IndexError:
                seen.append(-index)
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return seen

    with mock.patch.object(IndexCheck, "run"):
        same(loop)


@pytest.mark.parametrize("between", ["an edit", "another gradient"])
def test_it_does_not_if_anything_else_came_before_the_read(between, cluster, chain_plan):
    model, outside = tiny.language(), torch.ones((), requires_grad=True)
    pipe = planner.parallelize(model, adamw(model.parameters()), cluster(), plan=chain_plan)
    with pipe, mock.patch.object(IndexCheck, "run"):
        model(**tiny.words(0, rows=2))["loss"].backward()
        assert grads(model)
        loss = model(**bad_words(1, rows=6))["loss"]
        model.zero_grad() if between == "an edit" else (loss + outside).backward()
        with pytest.raises(IndexError):
            loss.item()
        with pytest.warns(planner.PlannerWarning), pytest.raises(planner.WorkerError, match="cannot go on"):
            model(**tiny.words(0, rows=2))


def test_closing_raises_an_error_that_nothing_waited_for(cluster, chain_plan):
    model = tiny.language()
    pipe = planner.parallelize(model, adamw(model.parameters()), cluster(), plan=chain_plan)
    model(**tiny.words(0, rows=2))
    with mock.patch.object(IndexCheck, "run"):
        model(**bad_words(0))
    with pytest.raises(planner.WorkerError, match="Call 2"):
        pipe.close()
    assert_same(model.state_dict(), tiny.language().state_dict())
