"""A forward that reaches beyond Python's objects, or stores and then raises, trains as it does plainly."""

import functools
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.device import DEVICE, ON_A_CARD
from tests.support.tiny import Custom, captures, numbers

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
