"""State beyond Python's objects is checked at each call, or the forward that uses it is not captured."""

import array
import contextvars
import datetime
import functools
import itertools
import logging
import math
import multiprocessing
import os
import random
import sqlite3
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.compiler import is_exporting
from torch.nn import functional as F

from planner import CaptureError
from planner.capture.call import call_of
from planner.capture.capture import capture
from planner.capture.torch_globals import TorchGlobals
from tests.capture.test_capture import X, assert_exact, captured
from tests.support import extras
from tests.support.tiny import Custom


def scaled(read, **members):
    return Custom(lambda m, x: m.chain(x) * read(m), **members)


def guard_of(model):
    call = call_of(model, model.forward, (X,), {})
    found = capture(call)
    assert found.chain.division.program.interface.batch_symbols
    return call.watch(found.chain.trace.outside, only_read=True)


READS = {
    "a file": lambda m: float(m.path.read_text()),
    "whether a file is there": lambda m: 1 + m.path.exists(),
    "a folder": lambda m: len(os.listdir(m.path.parent)),
    "NumPy's file": lambda m: float(np.loadtxt(str(m.path))),
    "a date": lambda m: datetime.date.today().year,
    "a database": lambda m: sqlite3.connect(":memory:").execute("select 2").fetchone()[0],
}


@pytest.mark.parametrize("name", READS)
def test_a_read_of_the_world_names_its_line(name, tmp_path):
    (path := tmp_path / "scale").write_text("2")
    with pytest.raises(CaptureError, match=r"test_outside\.py:\d+.* beyond Python's objects"):
        captured(scaled(READS[name], path=path), X)


class MakesAFolder(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, path):
        os.mkdir(path)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def test_a_custom_operator_that_reads_a_file_is_refused():
    with pytest.raises(CaptureError, match=r"extras\.py:\d+.* beyond Python's objects"):
        captured(Custom(lambda m, x: extras.scaled_by_size(m.chain(x), __file__)), X)


def test_a_side_effect_is_refused_before_it_happens_even_if_the_forward_catches_that(tmp_path, capsys, caplog):
    def caught(m):
        try:
            m.log.write("hi")
        except Exception:
            return 2

    effects = (
        lambda m: print("hi"),
        lambda m: m.path.write_text("hi"),
        lambda m: logging.getLogger(__name__).warning("hi"),
        lambda m: m.log.write("hi"),
        lambda m: sys.stdout.write("hi"),
        lambda m: os.mkdir(m.path),
        lambda m: os.remove(m.path.with_name("log")),
        lambda m: MakesAFolder.apply(m.a.weight, str(m.path)).sum().item(),
        caught,
    )
    with (tmp_path / "log").open("w") as log:
        for effect in effects:
            model = scaled(lambda m, effect=effect: effect(m) or 1, path=tmp_path / "new", log=log)
            with pytest.raises(CaptureError, match="beyond Python's objects"):
                captured(model, X)
            assert model.log is log
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("log", "")]
    assert "hi" not in capsys.readouterr().out + caplog.text


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (itertools.count, next),
        (lambda: (n for n in range(9)), next),
        (lambda: np.random.default_rng(0), lambda source: source.normal()),
        (lambda: random.Random(0), lambda source: source.random()),
    ],
)
def test_an_iterator_or_a_generator_is_refused_and_left_where_it_was(make, draw):
    source = make()
    for model in (scaled(lambda m: draw(m.source), source=source), scaled(lambda m, own=source: draw(own))):
        with pytest.raises(CaptureError, match="beyond Python's objects"):
            captured(model, X)
    assert draw(source) == draw(make())


def test_what_has_no_bearing_on_the_result_keeps_a_model_whole(tmp_path):
    def harmless(m):
        import json

        logging.getLogger(__name__).debug("not shown")
        with m.lock:
            return len(json.dumps(sorted({"b": 1}.items()))) * math.sqrt(np.prod([2, 3])) * (m.unused is not None)

    with (tmp_path / "log").open("w") as log:
        members = {"unused": log, "rng": np.random.default_rng(0), "lock": threading.Lock()}
        assert_exact(scaled(harmless, **members), X)


@pytest.mark.parametrize("maxsize", [None, 4])
def test_a_cache_is_checked_for_what_it_held(maxsize):
    values = types.SimpleNamespace(scale=2)
    cached = functools.lru_cache(maxsize)(lambda name: types.SimpleNamespace(value=getattr(values, name, 1)))
    guard = guard_of(scaled(lambda m: cached("scale").value))
    cached("other")
    assert guard.change() is None
    cached("scale").value = 3
    assert "value" in guard.change()
    cached("scale").value = 2
    cached.cache_clear()
    cached("scale")
    assert "cached()" in guard.change()


def test_a_cache_keeps_no_stand_in():
    noise = functools.cache(lambda: torch.randn(4, dtype=torch.float64))
    with pytest.raises(CaptureError, match="cache of"):
        captured(model := scaled(lambda m: noise()), X)
    assert type(noise()) is torch.Tensor
    assert_exact(model, X)


def test_each_change_of_hidden_state_fails_the_guard(monkeypatch):
    class Settings:
        pass

    numbers, shared, variable = array.array("d", [2]), multiprocessing.RawValue("d", 2), contextvars.ContextVar("scale")
    settings, prefix = Settings(), "planner_test_"
    settings.scale, weak = 2, weakref.ref(settings)
    monkeypatch.setattr(np, "script_scale", 2, raising=False)

    def read(m):
        held = numbers[0] * shared.value * variable.get(2) * weak().scale * getattr(Settings, "later", 2)
        named = np.script_scale * getattr(torch, "script_shift", 2) * torch.get_num_threads()
        return held * named * float(os.environ.get(prefix + "scale", 2))

    guard, threads = guard_of(scaled(read, act=nn.ReLU())), torch.get_num_threads()
    token = variable.set(3)
    assert "variable" in guard.change()
    variable.reset(token)
    for name, put in {
        "numbers": functools.partial(numbers.__setitem__, 0),
        "shared": functools.partial(setattr, shared, "value"),
    }.items():
        put(3)
        assert name in guard.change()
        put(2)
    for owner, name in (
        (settings, "scale"),
        (Settings, "later"),
        (np, "script_scale"),
        (torch, "script_shift"),
        (F, "linear"),
        (nn.ReLU, "forward"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, 3, raising=False)
            assert name in guard.change()
    with monkeypatch.context() as patch:
        patch.setenv("unread", "3")
        assert guard.change() is None
        patch.setenv(prefix + "scale", "3")
        assert "planner_test_scale" in guard.change()
    torch.set_num_threads(threads + 1)
    changed = guard.change()
    torch.set_num_threads(threads)
    assert ("get_num_threads" in changed, guard.change()) == (True, None)


def test_code_that_asks_whether_it_is_exported_hears_what_it_does_plainly():
    from transformers.utils import import_utils

    def forward(m, x):
        asked = torch.compiler.is_compiling() or is_exporting() or import_utils.is_tracing(x)
        return m.chain(x) if asked else m.chain(x).clamp(max=50)  # No row of the comparison comes so far.

    assert any("clamp" in node.op for node in assert_exact(Custom(forward), X).chain.trace.nodes)


@pytest.mark.parametrize(
    "is_plain",
    [lambda x: type(x) is torch.Tensor, lambda x: isinstance(x.size(0), int), lambda x: "Fake" not in repr(type(x))],
)
def test_code_that_can_tell_a_trace_from_a_plain_run_is_refused_whatever_the_values(is_plain):
    def forward(m, x):
        y = m.chain(x)
        limited = y.clamp(max=50)  # No row of the comparison comes so far.
        return limited if is_plain(y) else y

    with pytest.raises(CaptureError, match=r"test_outside\.py:\d+: return limited if .* another way"):
        captured(Custom(forward), X)


def test_a_question_that_has_one_answer_in_both_runs_keeps_a_model_whole():
    tracer = sys.gettrace()
    assert_exact(Custom(lambda m, x: m.chain(x) if isinstance(x, torch.Tensor) and x.size(0) > 1 else x), X)
    assert sys.gettrace() is tracer


def test_a_global_is_not_asked_for_its_truth():
    scope = {"table": torch.ones(2), "torch": torch}
    assert list(TorchGlobals({"torch"}).modules(scope, scope.keys(), frozenset())) == [torch]
