"""Draws a whole training script, stops it at a drawn moment, and runs the same command again."""

import contextlib
import json
import os
import random
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support import warm
from tests.support.parity import assert_same
from tests.support.workers import ROOT

RESUMABLE = (
    "log",
    "appended",
    "evaluation",
    "early",
    "plateau",
    "schedule",
    "scaler",
    "clip",
    "accuracy",
    "batch_norm",
)
READ_WEIGHTS = ("saves", "best", "average")
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
_HANG_S = 240

_SCRIPT = """
import copy, os, sys, threading, time, torch
from torch import nn
print("Started.", file=sys.stderr, flush=True)
stop, moment, delay = map(float, os.environ.get("STOP", "0 0 0").split())
moments = steps = 0

def tick():
    global moments
    moments += 1
    unsaved = stop == 9 and not os.path.exists("kept/model.safetensors")
    time.sleep((0.2 if unsaved else 0.01) * bool(stop))  # So that snapshots come due.
    if stop and moments == moment:
        print(f"Stopping after {{steps}} steps.", file=sys.stderr, flush=True)
        threading.Timer(delay, os.kill, [os.getpid(), int(stop)]).start()

def count(*_):
    global steps
    steps += 1

torch.manual_seed({seed})
norm = nn.Identity()
norm = nn.BatchNorm1d(16)  # batch_norm
model = nn.Sequential(nn.Linear(4, 16, bias=False), norm, nn.Tanh(), nn.Linear(16, 4)).double()
optimizer = torch.optim.{optimizer}
optimizer.register_step_post_hook(count)
loader = torch.utils.data.DataLoader(torch.randn({rows}, 4).double(), batch_size=8, shuffle=True)
held_out, best, bad, calls = torch.randn(8, 4).double(), float("inf"), 0, 0
scaler = torch.amp.GradScaler("cpu", enabled=False)
scaler = torch.amp.GradScaler("cpu", growth_interval=3)  # scaler
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2, factor=0.7)  # plateau
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)  # schedule
average = copy.deepcopy(model.state_dict())  # average
log = open("log.csv", "w")  # log
for epoch in range({epochs}):
    total = 0
    for x in loader:
        calls += 1
        tick()
        output = model(x)
        if {zero_first} and (calls - 1) % {calls} == 0:
            optimizer.zero_grad()
        loss = (output - x).square().mean()
        total += loss.detach()
        tick()
        loss = loss * (float("inf") if calls % 7 == 3 else 1)  # scaler
        scaler.scale(loss).backward()
        tick()
        if calls % {calls} == 0:
            size = 0
            scaler.unscale_(optimizer)  # clip
            size = nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()  # clip
            scaler.step(optimizer)
            scaler.update()
            tick()
            schedule.step()  # schedule
            [average[name].lerp_(p.detach(), 0.1) for name, p in model.named_parameters()]  # average
            if not {zero_first}:
                optimizer.zero_grad()
            print(calls, loss.item(), size, scaler.get_scale(), optimizer.param_groups[0]["lr"], file=log)  # log
        total += (output.argmax(1) == x.argmax(1)).sum() / 1000  # accuracy
    score = total.item()
    model.eval()  # evaluation
    score = (torch.no_grad()(model)(held_out) - 0.3 * held_out).square().mean().item()  # evaluation
    model.train()  # evaluation
    tick()
    with open("epochs.txt", "a") as file: print(epoch, f"{{score:.5f}}", file=file)  # appended
    plateau.step(score)  # plateau
    torch.save(model.state_dict(), f"epoch{{epoch}}.pt")  # saves
    if score < best: torch.save(model.state_dict(), "best.pt")  # best
    best, bad = (score, 0) if score < best else (best, bad + 1)
    if bad == 2: break  # early
log.close()  # log
torch.save(average, "average.pt")  # average
torch.save([model.state_dict(), optimizer.state_dict()["state"], best, scaler.get_scale()], "final.pt")
"""


class Outcome(NamedTuple):
    features: list
    stop: str
    kept: int
    """The step from which the second run went on."""
    ending: str
    """`resumed` or `refused`."""


def draw_script(draw, features=None):
    """The text of a script, and what it does beside training."""
    if features is None:
        features = [name for name in RESUMABLE if draw.random() < 0.6]
        features += [name for name in READ_WEIGHTS if draw.random() < 0.15]
    text = _SCRIPT.format(
        seed=draw.randrange(1000),
        optimizer=draw.choice(["AdamW(model.parameters(), 0.05)", "SGD(model.parameters(), 0.1, momentum=0.9)"]),
        rows=8 * draw.choice([4, 6]),
        epochs=draw.randrange(4, 8),
        calls=draw.choice([1, 2]),
        zero_first=draw.choice([False, True]),
    )
    left_out = {*RESUMABLE, *READ_WEIGHTS} - set(features)
    return "\n".join(line for line in text.splitlines() if line.rpartition("# ")[2] not in left_out), features


def _files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _results(folder):
    found = {path.name: torch.load(path) for path in folder.glob("*.pt")}
    for path in (*folder.glob("*.csv"), *folder.glob("*.txt")):
        numbers = [list(map(float, line.split())) for line in path.read_text().splitlines()]
        found[path.name] = torch.tensor(numbers, dtype=torch.float64).nan_to_num(-1, -2, -3)
    return dict(sorted(found.items()))


def _launch(folder, checkout, stop="0 0 0"):
    flags = ["--checkpoint", "kept", "--stages", "2", "--microbatch-size", "8", "train.py"]
    return (warm.run if checkout == ROOT else subprocess.run)(
        [sys.executable, "-m", "planner", "launch", *flags],
        cwd=folder,
        env=os.environ | {"STOP": stop, "PYTHONPATH": str(checkout)},
        capture_output=True,
        text=True,
        timeout=_HANG_S,
    )


def trial(seed, scratch, cluster=None, checkout=ROOT, features=None):
    """Raises unless the second run ends as plain PyTorch does, or is refused with every file as it was."""
    draw, plain, job = random.Random(seed), Path(scratch, "plain"), Path(scratch, "job")
    text, features = draw_script(draw, features)
    for folder in (plain, job):
        folder.mkdir(parents=True)
        (folder / "train.py").write_text(text)
    if cluster:
        (job / "cluster.json").write_text(json.dumps(cluster))
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        stack.enter_context(contextlib.redirect_stderr(None))
        stack.enter_context(contextlib.redirect_stdout(None))
        os.chdir(plain)
        moments = runpy.run_path("train.py")["moments"]
    stop = SIGNALS[seed % len(SIGNALS)]
    first = _launch(job, checkout, f"{stop.value} {draw.randrange(2, moments)} {draw.random() * 0.03}")
    taken = re.search(r"Stopping after (\d+)", first.stderr)
    assert taken and first.returncode in (0, 130, -stop), first.stderr
    before, second = _files(job), _launch(job, checkout)
    said = re.search(r"after step (\d+)", second.stderr)
    kept = int(said[1]) if said else 0
    assert stop == signal.SIGKILL or kept >= int(taken[1]), f"{taken[1]} steps were taken.\n{second.stderr}"
    if second.returncode:
        assert not set(features).isdisjoint(READ_WEIGHTS), f"It was refused.\n{first.stderr}\n{second.stderr}"
        assert "Started." not in second.stderr and "--from-weights" in second.stderr, second.stderr
        assert "will not resume" in first.stderr, first.stderr
        assert _files(job) == before
    else:
        assert_same(_results(job), _results(plain), 1e-8)
    return Outcome(features, stop.name, kept, "refused" if second.returncode else "resumed")
