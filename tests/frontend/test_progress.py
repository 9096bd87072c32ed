"""What a pipeline shows of itself."""

import io
import math
import sys
import time

import pytest

import planner
from planner.report import progress
from tests.support import tiny
from tests.support.parity import sgd


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(stderr, cluster, **options):
    model = tiny.language()
    optimizer = sgd(model.parameters())
    with pytest.MonkeyPatch.context() as patch, planner.parallelize(model, optimizer, cluster, **options):
        patch.setenv("TERM", "xterm")
        patch.setenv("FORCE_COLOR", "1")
        patch.setattr(sys, "stderr", stderr)
        tiny.train(model, optimizer, range(2))
    return stderr.getvalue()


def test_a_terminal_shows_each_phase_and_then_the_plan_once(cluster, capsys):
    text = shown(Terminal(), cluster(2), stages=2, microbatch_size=6)
    places = [text.index(words) for words in ("Capturing", "Profiling", "Solving", "Sending weights", "2 stages")]
    assert places == sorted(places) and text.count("step time") == 1
    assert "100%" in text[places[3] : places[4]] and not capsys.readouterr().out


def test_off_a_terminal_a_long_phase_gets_a_line_and_the_plan_follows(cluster, chain_plan, monkeypatch):
    monkeypatch.setattr(progress, "LONG_PHASE_S", 1e-3)
    text = shown(io.StringIO(), cluster(), plan=chain_plan)
    assert text.startswith("planner: Capturing the model...\n") and text.count("Capturing") == 1
    assert text.count("step time") == 1 and "3 stages" in text and "\x1b" not in text
    assert shown(io.StringIO(), cluster(), plan=chain_plan, progress=False) == ""


def test_short_phases_add_up_and_get_ever_fewer_lines(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LONG_PHASE_S", 0.02)
    display, began_s = progress.Display(wanted=True), time.monotonic()
    for _ in range(60):
        with display.phase("Capturing the model"):
            time.sleep(0.005)
    assert 1 <= len(capsys.readouterr().err.splitlines()) <= math.log2(1 + (time.monotonic() - began_s) / 0.02)


def test_nothing_is_shown_of_a_short_job_off_a_terminal_or_when_it_is_not_wanted(cluster, chain_plan, monkeypatch):
    monkeypatch.setattr(progress, "LONG_PHASE_S", 600)
    assert shown(io.StringIO(), cluster(), plan=chain_plan) == ""
    assert shown(Terminal(), cluster(), plan=chain_plan, progress=False) == ""
    with pytest.raises(planner.ConfigError, match="progress cannot be 'no'"):
        planner.parallelize(tiny.language(), cluster=cluster(), progress="no")


def test_a_callback_takes_the_place_of_the_bars(cluster):
    heard = []
    assert shown(Terminal(), cluster(1), microbatch_size=6, progress=lambda *news: heard.append(news)) == ""
    assert {label for label, _, _ in heard} <= {"Layers", "Measuring links"} and heard[-1][1] == heard[-1][2]


def test_a_pipeline_prints_its_plan_and_reports_its_run(cluster, tmp_path):
    model = tiny.language()
    optimizer = sgd(model.parameters())
    with planner.parallelize(model, optimizer, cluster(2), stages=2, microbatch_size=6) as pipe:
        assert "Language: no plan yet" in str(pipe)
        model(**tiny.words(0))
        assert str(pipe) == str(pipe.plan) and len(str(pipe).splitlines()) < 10
        assert all(words in str(pipe) for words in ("2 stages", "w0", "w1", "Predicted step time"))
        assert "Predicted step of" in pipe.report()
        tiny.train(model, optimizer)
        assert "Measured step of" in pipe.report(tmp_path / "run.html")
        assert "Language: training plan" in (tmp_path / "run.html").read_text()
        pipe.replan(stages=1)
        assert "1 stage" in pipe.report() and "Measured step of" not in pipe.report()
    assert str(pipe).endswith("The pipeline is closed.")
