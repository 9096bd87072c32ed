"""One short training run with a fault struck at a chosen moment, compared with the undisturbed run."""

import contextlib
import random
import tempfile
import threading
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

import planner
from planner.driver.journal import Journal
from planner.driver.recovery import RecoveringDriver
from tests.support import extras, tiny
from tests.support.parity import assert_same, hand_plan
from tests.support.workers import Relay, cluster_of, revive

KINDS = ("kill", "freeze", "cut")
PHASES = ("forward", "backward", "optimizer step", "snapshot", "recovery")
LAYOUTS = (tiny.CHAIN, [["w0", "w1"], ["w2"]], [["w0"], ["w1", "w2"]])
STEPS = 6


@dataclass
class Outcome:
    notice_s: float
    """From the fault until the driver knows."""
    resume_s: float
    """From the fault until the step that it interrupted is done."""
    warnings: list
    devices: tuple
    """Those of the plan at the end."""


def build(folder):
    model = tiny.language(dropout=0.2)
    model.blocks[1].register_forward_hook(lambda module, inputs, output: extras.tripwire(output, folder, "forward"))
    return model, extras.TrippingAdamW([{"params": model.parameters(), "folder": folder}], lr=0.01)


def train(model, optimizer, before_step=lambda step: None):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    torch.manual_seed(3)
    for step in range(STEPS):
        before_step(step)
        optimizer.zero_grad()
        model(**tiny.words(step))["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    before_step(STEPS)


class Arena:
    def __init__(self, workers, timeout_s):
        self.workers, self.timeout_s = workers, timeout_s
        self._scratch = tempfile.TemporaryDirectory(prefix="planner-chaos-")
        self.folder = self._scratch.name
        model, optimizer = build(self.folder)
        self.plans = [hand_plan(model, tiny.words(0), cluster_of(workers), groups) for groups in LAYOUTS]
        self.plans = [p.model_copy(update={"options": p.options.of(use_all_devices=True)}) for p in self.plans]
        with planner.parallelize(model, optimizer, cluster_of(workers), plan=self.plans[0], step_on="workers"):
            train(model, optimizer)
        self.expected = model.state_dict(), optimizer.state_dict()["state"]

    def trial(self, kind, phase, seed):
        """Raises unless the run ends with the undisturbed weights and optimizer state."""
        draw = random.Random(seed)
        victim, other = draw.sample(range(3), 2)
        fault_step, snapshot_step, plan = draw.randrange(1, STEPS), draw.randrange(1, STEPS), draw.choice(self.plans)
        snapshot_step = fault_step if phase == "snapshot" else snapshot_step
        revive(self.workers)
        moments, now = {}, {"step": 0}
        model, optimizer = build(self.folder)

        def strike():
            if "struck" not in moments:
                moments["struck"] = time.monotonic()
                worker = self.workers[victim]
                {"kill": worker.kill, "crash": worker.crash, "freeze": worker.freeze, "cut": relays[victim].cut}[kind]()

        def before_step(step):
            now["step"] = step
            if "noticed" in moments:
                moments.setdefault("resumed", time.monotonic())
            if step == fault_step and phase == "recovery":
                self.workers[other].crash()
            elif step == fault_step and phase != "snapshot":
                self._arm(phase, strike)

        def striking(method, wanted):
            def stream(*arguments):
                if phase == wanted and now["step"] == fault_step:
                    strike()
                yield from method(*arguments)

            return stream

        def recover(*arguments, original=RecoveringDriver._recover):
            if "struck" in moments:
                moments.setdefault("noticed", time.monotonic())
            return original(*arguments)

        with contextlib.ExitStack() as stack:
            relays = [stack.enter_context(Relay(worker.port)) for worker in self.workers]
            cluster = cluster_of(self.workers) | {"default_link": plan.cluster.default_link}
            cluster["devices"] = [d | {"address": r.address} for d, r in zip(cluster["devices"], relays, strict=True)]
            for owner, name, replacement in [
                (Journal, "due", lambda *_: now["step"] == snapshot_step),
                (Journal, "entries", striking(Journal.entries, "recovery")),
                (RecoveringDriver, "stream", striking(RecoveringDriver.stream, "snapshot")),
                (RecoveringDriver, "_recover", recover),
            ]:
                stack.enter_context(mock.patch.object(owner, name, replacement))
            caught = stack.enter_context(warnings.catch_warnings(record=True))
            warnings.simplefilter("always", planner.PlannerWarning)
            with planner.parallelize(
                model, optimizer, cluster, plan=plan, timeout=self.timeout_s, step_on="workers"
            ) as pipe:
                train(model, optimizer, before_step)
        assert_same((model.state_dict(), optimizer.state_dict()["state"]), self.expected, 1e-12)
        told = [str(warning.message) for warning in caught if warning.category is planner.PlannerWarning]
        return Outcome(*(moments[name] - moments["struck"] for name in ("noticed", "resumed")), told, pipe.plan.devices)

    def _arm(self, phase, strike):
        reached = Path(self.folder, "reached")

        def watch():
            deadline = time.monotonic() + 60
            while not reached.exists() and time.monotonic() < deadline:
                time.sleep(0.002)
            reached.unlink()
            strike()

        Path(self.folder, phase).touch()
        threading.Thread(target=watch, daemon=True).start()
