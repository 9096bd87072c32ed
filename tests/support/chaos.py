"""One short training run with a fault struck at a chosen moment, compared with the undisturbed run."""

import contextlib
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import planner
from planner.driver.checkpoint import MODEL_FILE
from planner.driver.interface import JobDriver
from planner.driver.journal import Journal
from tests.support import extras, functions, tiny
from tests.support.parity import assert_same, hand_plan
from tests.support.workers import Relay, cluster_of, revive, until

KINDS = ("kill", "freeze", "cut", "return", "driver", "outage")
"""A worker that is to `return` is killed, and started again once the job has gone on without it. In an `outage` all
workers freeze, until the job has begun to wait for them."""
PHASES = ("forward", "backward", "optimizer step", "snapshot", "recovery")
LAYOUTS = (tiny.CHAIN, [["w0", "w1"], ["w2"]], [["w0"], ["w1", "w2"]], [*tiny.CHAIN, ["w1"], ["w0"]])
CALLS = (1, 3)
STEPS = 6
OPAQUE = functions.by_name(functions.Reversed)


@dataclass
class Outcome:
    notice_s: float | None
    """From the fault until the driver knows."""
    resume_s: float
    """From the fault until the step that it interrupted is done. For a worker that returns, from its start until it
    has taken part in a step."""
    warnings: list
    devices: tuple
    """Those of the plan at the end."""


class Script(NamedTuple):
    """What happens in one run."""

    phase: str
    calls: int
    fault_step: int
    snapshot_step: int


def build(folder):
    model = tiny.language(dropout=0.2)
    model.blocks[1].register_forward_hook(lambda module, inputs, output: extras.tripwire(output, folder, "forward"))
    model.blocks[2].register_forward_hook(lambda module, inputs, output: OPAQUE.apply(output, 0.5))
    return model, extras.TrippingAdamW([{"params": model.parameters(), "folder": folder}], lr=0.01)


def train(model, optimizer, before_step=lambda step: None, calls=1, first=0):
    if first == 0:
        torch.manual_seed(3)
    for step in range(first, STEPS):
        before_step(step)
        optimizer.param_groups[0]["lr"] = 0.01 / (1 + step)
        optimizer.zero_grad()
        for call in range(calls):
            model(**tiny.words(step * calls + call))["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    before_step(STEPS)


def arm(folder, phase, strike):
    """Have `strike` called when a worker is in the middle of this phase."""
    reached = Path(folder, "reached")

    def watch():
        deadline = time.monotonic() + 60
        while not reached.exists() and time.monotonic() < deadline:
            time.sleep(0.002)
        reached.unlink()
        strike()

    Path(folder, phase).touch()
    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def scripted(script, folder, strike, cause_recovery):
    """Gives the function to call before each step, with which the script's snapshot and fault come about."""
    now = {"step": 0}

    def before_step(step):
        now["step"] = step
        if step == script.fault_step and script.phase == "recovery":
            cause_recovery()
        elif step == script.fault_step and script.phase != "snapshot":
            arm(folder, script.phase, strike)

    def striking(method, wanted):
        def stream(*arguments):
            if script.phase == wanted and now["step"] == script.fault_step:
                strike()
            yield from method(*arguments)

        return stream

    snapshot_steps = {script.snapshot_step, *[script.fault_step] * (script.phase == "snapshot")}
    with (
        mock.patch.object(Journal, "due", lambda *_: now["step"] in snapshot_steps),
        mock.patch.object(Journal, "entries", striking(Journal.entries, "recovery")),
        mock.patch.object(JobDriver, "stream", striking(JobDriver.stream, "snapshot")),
    ):
        yield before_step


def doomed_driver(script, folder, cluster, options):
    """Trains until it is killed."""
    torch.set_num_threads(1)
    model, optimizer = build(folder)
    pipe = planner.parallelize(model, optimizer, cluster, **options)
    strike, leave = lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: pipe._job.driver.disconnect(returns=True)
    with scripted(script, folder, strike, leave) as before_step:
        train(model, optimizer, before_step, script.calls)


class Arena:
    def __init__(self, workers, timeout_s):
        self.workers, self.timeout_s = workers, timeout_s
        self._scratch = tempfile.TemporaryDirectory(prefix="planner-chaos-")
        self.folder = self._scratch.name
        model, _ = build(self.folder)
        self.plans = [hand_plan(model, tiny.words(0), cluster_of(workers), groups) for groups in LAYOUTS]
        self.plans = [p.model_copy(update={"options": p.options.of(use_all_devices=True)}) for p in self.plans]
        self._expected = {calls: self._undisturbed(calls) for calls in CALLS}
        self.expected = self._expected[1]

    def _undisturbed(self, calls):
        model, optimizer = build(self.folder)
        with planner.parallelize(model, optimizer, cluster_of(self.workers), plan=self.plans[0], step_on="workers"):
            train(model, optimizer, calls=calls)
        return model.state_dict(), optimizer.state_dict()["state"]

    def trial(self, kind, phase, seed):
        """Raises unless the run ends with the undisturbed weights and optimizer state."""
        draw = random.Random(seed)
        victim, other = draw.sample(range(3), 2)
        fault_step = draw.randrange(1, STEPS - 2 * (kind == "return"))
        script, plan = Script(phase, draw.choice(CALLS), fault_step, draw.randrange(1, STEPS)), draw.choice(self.plans)
        plan = plan.model_copy(update={"profile": plan.profile.model_copy(update={"calls_per_step": script.calls})})
        options = {"plan": plan, "timeout": self.timeout_s, "step_on": "workers"}
        revive(self.workers)
        model, optimizer = build(self.folder)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", planner.PlannerWarning)
            if kind == "driver":
                times, pipe = self._kill_the_driver(script, model, optimizer, options)
            else:
                times, pipe = self._strike_a_worker(kind, victim, other, script, model, optimizer, options)
        assert_same((model.state_dict(), optimizer.state_dict()["state"]), self._expected[script.calls], 1e-12)
        told = [str(warning.message) for warning in caught if warning.category is planner.PlannerWarning]
        return Outcome(*times, told, pipe.plan.devices)

    def _kill_the_driver(self, script, model, optimizer, options):
        processes, cluster, done_s = multiprocessing.get_context("forkserver"), cluster_of(self.workers), {}
        processes.set_forkserver_preload([__name__, "torch._dynamo", "planner.frontend.pipeline"])
        with tempfile.TemporaryDirectory() as kept:
            options = options | {"checkpoint": kept}
            (driver := processes.Process(target=doomed_driver, args=(script, self.folder, cluster, options))).start()
            driver.join(120)
            assert driver.exitcode == -signal.SIGKILL
            struck_s = time.monotonic()
            with planner.parallelize(model, optimizer, cluster, **options) as pipe:
                first = pipe.load(kept)["step"] if Path(kept, MODEL_FILE).exists() else 0
                assert first >= script.snapshot_step or script.snapshot_step >= script.fault_step, "work was lost"
                train(model, optimizer, lambda step: done_s.update({step: time.monotonic()}), script.calls, first)
        return (None, done_s[script.fault_step + 1] - struck_s), pipe

    def _strike_a_worker(self, kind, victim, other, script, model, optimizer, options):
        moments, worker = {}, self.workers[victim]

        def strike():
            if "struck" not in moments:
                moments["struck"] = time.monotonic()
                ways = {"crash": worker.crash, "freeze": worker.freeze, "cut": relays[victim].cut, "outage": freeze_all}
                ways.get(kind, worker.kill)()

        def freeze_all():
            for each in self.workers:
                each.freeze()

        def wait_for_more(*arguments, original=JobDriver._wait_for_more):
            for each in self.workers if kind == "outage" else ():
                threading.Timer(self.timeout_s, each.thaw).start()
            return original(*arguments)

        def recover(*arguments, original=JobDriver._recover):
            if "struck" in moments:
                moments.setdefault("noticed", time.monotonic())
            return original(*arguments)

        def before_step(step):
            if "noticed" in moments:
                moments.setdefault("resumed", time.monotonic())
            if kind == "return" and step == STEPS - 1:
                moments["started"] = time.monotonic()
                worker.start()
                prober = pipe._job.driver.replanner._prober
                until(lambda: prober._answered >= set(prober.missing), 60, "the prober")
            elif kind == "return" and step == STEPS:
                assert f"w{victim}" in pipe.plan.devices and pipe.timeline()
                moments["resumed"] = moments["struck"] + time.monotonic() - moments["started"]
            as_scripted(step)

        with contextlib.ExitStack() as stack:
            relays = [stack.enter_context(Relay(each.port)) for each in self.workers]
            cluster = cluster_of(self.workers) | {"default_link": options["plan"].cluster.default_link}
            cluster["devices"] = [d | {"address": r.address} for d, r in zip(cluster["devices"], relays, strict=True)]
            as_scripted = stack.enter_context(scripted(script, self.folder, strike, self.workers[other].crash))
            stack.enter_context(mock.patch.object(JobDriver, "_recover", recover))
            stack.enter_context(mock.patch.object(JobDriver, "_wait_for_more", wait_for_more))
            with planner.parallelize(model, optimizer, cluster, **options) as pipe:
                train(model, optimizer, before_step, script.calls)
            moments.setdefault("resumed", time.monotonic())  # Only `close` waits for the last optimizer step.
        return [moments[name] - moments["struck"] for name in ("noticed", "resumed")], pipe
