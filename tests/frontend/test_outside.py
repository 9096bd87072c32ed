"""A forward that reaches beyond Python's objects, or stores and then raises, trains as it does plainly."""

import contextlib
import functools
import os
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import planner
from tests.support import extras
from tests.support.device import DEVICE, ON_A_CARD
from tests.support.parity import hand_plan, sgd
from tests.support.tiny import CHAIN, Custom, captures, numbers

pytestmark = pytest.mark.usefixtures("workers")


def test_files_prints_and_generators_are_as_in_plain_training(cluster, tmp_path, capsys):
    def forward(m, x):
        print("hi")
        with (tmp_path / "log").open("a") as log:
            log.write("called\n")
        return (m.chain(x) * float((tmp_path / "scale").read_text()) * m.rng.normal()).square().mean()

    def loop(model, optimizer):
        (tmp_path / "log").write_text("")
        for step in range(3):
            (tmp_path / "scale").write_text(str(step + 1))
            model(numbers(4, 4, seed=step)).backward()
            optimizer.step()
        return len((tmp_path / "log").read_text()), capsys.readouterr().out.count("hi"), float(model.rng.normal())

    _, notes = captures(Custom(forward, rng=np.random.default_rng(0)), loop, cluster)
    assert any("beyond Python's objects" in note for note in notes)


def test_a_cache_and_the_environment_are_followed_by_a_whole_capture(cluster, monkeypatch):
    scale = functools.cache(lambda: float(os.environ["PLANNER_SCALE"]))

    def loop(model, optimizer):
        for step in range(4):
            if step % 2 == 0:
                monkeypatch.setenv("PLANNER_SCALE", str(step + 1))
                scale.cache_clear()
            model(numbers(4, 4, seed=step)).backward()
            optimizer.step()

    assert captures(Custom(lambda m, x: m.chain(x).square().mean() * scale()), loop, cluster) == (2, [])


@pytest.mark.skipif(ON_A_CARD, reason="A bad label would end this process's use of the card")
@pytest.mark.parametrize("counts", [False, True])
def test_a_bad_batch_leaves_what_was_stored_before_the_failing_line(counts, cluster):
    def forward(m, x, labels):
        if counts:
            m.begun += 1
        loss = F.cross_entropy(m.c(m.norm(m.b(m.a(x)))), labels)
        if counts:
            m.ended += 1
        return loss

    def loop(model, optimizer):
        for step in range(4):
            try:
                model(numbers(4, 4, seed=step), torch.full((4,), 1 if step % 2 else 9, device=DEVICE)).backward()
            except IndexError:
                continue
            optimizer.step()
        return model.begun, model.ended

    captures(Custom(forward, norm=nn.BatchNorm1d(4), begun=0, ended=0), loop, cluster)


def solved(m, x):
    """Raises on a worker if a row of `x` is zero."""
    return torch.linalg.inv(m.c(x)[:, :1, None] * 0 + x[:, :1, None]).square().mean()


def skipping(model, optimizer, bad=(1, 3)):
    for step in range(5):
        x = numbers(8, 4, seed=step)
        x[-1] *= step not in bad
        optimizer.zero_grad()
        try:
            (loss := model(x)).backward()
            loss.item()
        except torch.linalg.LinAlgError:
            continue
        optimizer.step()
    return model.begun, model.ended


@pytest.mark.parametrize(("norm", "bad"), [(nn.Identity, (0, 3)), (nn.BatchNorm1d, (1, 3))])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_an_error_on_a_worker_leaves_what_was_stored_before_the_failing_line(norm, bad, in_pieces, cluster):
    def forward(m, x):
        if in_pieces:
            np.random.rand()
        m.begun += 1
        loss = m.b(m.norm(m.a(x))).square().mean() + 1e-4 * m.solve(x)
        m.ended += 1
        return loss

    model = Custom(forward, norm=norm(4), solve=Custom(solved), begun=0, ended=0)
    captures(model, functools.partial(skipping, bad=bad), cluster)


@pytest.mark.skipif(ON_A_CARD, reason="A bad index would end this process's use of the card")
@pytest.mark.parametrize("bad", [0, 1])
def test_a_bad_label_leaves_the_arguments_as_they_are_at_the_failing_line(bad, cluster):
    def forward(m, x, labels, log):
        log["features"] = (y := m.chain(x)).detach()
        log["loss"] = (loss := nn.functional.cross_entropy(y, labels)).detach()
        return loss

    def loop(model, optimizer):
        logs = [{} for _ in range(3)]
        for step, log in enumerate(logs):
            with contextlib.suppress(IndexError):
                model(numbers(4, 4, seed=step), torch.full([4], 9 * (step == bad)), log).backward()
                optimizer.step()
        assert list(logs[bad]) == ["features"]
        return logs

    captures(Custom(forward), loop, cluster)


def test_a_constant_index_in_a_call_that_updates_buffers(cluster):
    def forward(m, x):
        return m.chain(m.norm(x)).index_select(1, torch.tensor([2, 0], device=x.device)).square().sum()

    def loop(model, _):
        model(numbers(4, 4)).backward()

    assert captures(Custom(forward, norm=nn.BatchNorm1d(4)), loop, cluster) == (1, [])


def test_an_rnn_is_captured_once(cluster):
    def loop(model, optimizer):
        for step in range(3):
            model(numbers(4, 3, 4, seed=step)).backward()
            optimizer.step()

    model = Custom(lambda m, x: m.chain(m.rnn(x)[0]).sum(), rnn=nn.GRU(4, 4, batch_first=True))
    assert captures(model, loop, cluster) == (1, [])


@pytest.mark.parametrize("bad", [(0, 2), (1, 3)])
def test_a_forward_that_catches_an_error_goes_on(bad, cluster):
    def forward(m, x):
        try:
            return m.chain(x).square().mean() + 1e-4 * solved(m, x)
        except torch.linalg.LinAlgError:
            return m.chain(x).abs().mean()

    captures(Custom(forward, begun=0, ended=0), functools.partial(skipping, bad=bad), cluster)


@pytest.mark.skipif(ON_A_CARD, reason="A bad index would end this process's use of the card")
@pytest.mark.parametrize("overlap", [False, True])
def test_training_ends_if_the_scripts_python_has_gone_past_a_piece_that_raises(overlap, cluster):
    def forward(m, x):
        np.random.rand()
        y = m.pick(x)
        m.ended += 1
        return m.chain(y).sum()

    pick = Custom(lambda m, x: (y := m.a(x)).gather(1, (y * 0 + x).abs().long() // 100))
    model, x = Custom(forward, pick=pick, ended=0), numbers(4, 4)
    with planner.parallelize(model, sgd(model.parameters()), cluster(1), overlap=overlap), warnings.catch_warnings():
        warnings.simplefilter("ignore", planner.PlannerWarning)
        model(x).backward()
        with pytest.raises(RuntimeError, match="out of bounds"):
            model(x + 900)
        if overlap:
            with pytest.raises(planner.PlannerError, match="overlap=False"):
                model(x)
        else:
            model(x).backward()
            assert model.ended == 2


def test_a_global_that_an_operator_reads_must_be_the_same_on_the_workers(cluster, monkeypatch):
    model, x = Custom(lambda m, x: extras.limited(m.chain(x)).sum()), numbers(4, 4)
    with planner.parallelize(model, cluster=cluster(), plan=hand_plan(model, (x,), cluster(), CHAIN)):
        model(x).backward()
        monkeypatch.setattr(extras, "LIMIT", 1e5)  # No made-up input comes so far.
        with pytest.raises(planner.WorkerError, match=r"extras\.LIMIT`, which planner_tests\.limited"):
            model(x)


@pytest.mark.skipif(ON_A_CARD, reason="An emulated card has no sparse tensors")
def test_the_raw_entries_of_a_summed_sparse_gradient_are_refused(cluster):
    model = Custom(lambda m, ids: m.chain(m.table(ids)).sum(), table=nn.Embedding(5, 4, sparse=True))
    ids, table = torch.tensor([2, 2, 2, 2]), model.table.weight
    with planner.parallelize(model, cluster=cluster(), plan=hand_plan(model, (ids,), cluster(), CHAIN)):
        model(ids).backward()
        for look in (lambda: table.grad._values(), lambda: table.grad.clone()._indices(), lambda: table.grad._nnz()):
            with pytest.raises(planner.ConfigError, match=r"coalesce\(\)"):
                look()
        assert table.grad.coalesce()._nnz() == 1
    with pytest.raises(planner.ConfigError, match=r"coalesce\(\)"):
        table.grad._values()


@pytest.mark.skipif(ON_A_CARD, reason="An emulated card has no sparse tensors")
def test_a_sparse_gradient_never_passes_for_a_dense_one_after_a_new_plan(cluster):
    model = Custom(lambda m, ids: m.chain(m.table(ids)).sum(), table=nn.Embedding(5, 4, sparse=True))
    with planner.parallelize(model, sgd(model.parameters()), cluster(1)) as pipe:
        model(torch.tensor([0, 2, 2, 4])).backward()
        pipe.replan()
        with pytest.raises(planner.ConfigError, match="has become dense"):
            assert model.table.weight.grad.is_sparse
