"""Python state that a forward or a hook writes is true after every call, or the call is refused."""

import copy
import dataclasses
import functools
import queue
import sys
import time
from collections import defaultdict, deque

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import planner
from tests.support.parity import assert_same, sgd
from tests.support.tiny import Custom, captures, numbers

pytestmark = pytest.mark.usefixtures("workers")

LATEST = 0.0


class Meter:
    def __init__(self):
        self.total = self.count = self.mean = 0

    def update(self, value, rows):
        self.total += value * rows
        self.count += rows
        self.mean = self.total / self.count


@dataclasses.dataclass(slots=True)
class Record:
    norm: float = 0.0


def logging(model, x):
    global LATEST
    hidden = model.a(x)
    size = hidden.abs().mean()
    model.last, model.stats["size"], LATEST = size.item(), float(size), size.item() * 2
    model.history.append({"positive": (hidden > 0).sum().item(), "rows": x.shape[0]})
    model.recent.append(size.item())
    model.by_name["size"].append(size.item())
    model.meter.update(size.item(), x.shape[0])
    model.record.norm = model.b.weight.norm().item()
    model.pair[1] = float(size.item())
    model.calls += 1
    return model.c(model.b(hidden)).square().mean() + size


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_stored_numbers_are_true_after_every_call_and_cause_no_captures(cluster):
    def loop(model, optimizer):
        seen = []
        for seed in range(6):
            if seed == 4:
                model.history, model.meter.total = [], 0.0
            model(numbers(4 + seed % 2, 4, seed=seed)).backward()
            optimizer.step()
            stored = [model.last, model.stats, LATEST, model.history, [*model.recent], model.by_name["size"]]
            seen.append(copy.deepcopy([*stored, vars(model.meter), model.record.norm, model.pair, model.calls]))
        assert [*map(type, (model.last, model.calls, model.history[0]["positive"]))] == [float, int, int]
        return seen

    members = {"last": 0.0, "stats": {}, "history": [], "recent": deque(maxlen=2), "by_name": defaultdict(list)}
    model = Custom(logging, meter=Meter(), record=Record(), pair=[0.0, 0.0], calls=0, **members)
    count, notes = captures(model, loop, cluster)
    assert count <= 3 and notes == []


def test_what_hooks_collect_is_there_with_its_gradient(cluster):
    def loop(model, optimizer):
        features, collected, latest, seen = {}, [], 0.0, []

        def hook(module, inputs, output):
            nonlocal latest
            features["b"], latest = output, output.std().item()
            collected.append(output.detach())

        with model.b.register_forward_hook(hook):
            for seed in range(4):
                (model(numbers(4, 4, seed=seed)).mean() + features["b"].square().mean()).backward()
                optimizer.step()
                seen.append(latest)
        return seen, collected

    count, notes = captures(Custom(Custom.chain), loop, cluster)
    assert count <= 3 and notes == []


def smoothing(model, x):
    hidden = model.a(x) / (1 + model.scale)
    model.scale = 0.5 * model.scale + hidden.abs().mean().item()
    return model.c(model.b(hidden))


def caching(model, x):
    if not model.ready:
        model.shift.add_(1)
        model.ready = True
    if model.table is None or x.shape[1] > model.table.shape[0]:
        model.table = torch.linspace(0, 1, x.shape[1], dtype=x.dtype, device=x.device)[:, None]
    model.mode = "run"
    return model.chain(x + model.shift + model.table[: x.shape[1]])


def replacing(model, x):
    if x.shape[1] > model.length:
        model.length = int(x.shape[1])
        model.register_buffer("shift", model.shift * 0.5 + 1, persistent=False)
    if x.shape[1] == 2:
        model.register_buffer("shift", model.first_shift, persistent=False)
    return model.chain(x + model.shift)


def swapping(model, x):
    if not model.ready:
        model.step, model.ready = nn.Softplus(beta=2), True
    return model.chain(model.step(x))


@pytest.mark.parametrize("forward", [smoothing, caching, replacing, swapping])
def test_a_later_call_reads_what_an_earlier_one_wrote(forward, cluster):
    def loop(model, optimizer):
        seen = []
        for seed, length in enumerate([3, 5, 2, 3]):
            model.mode = "idle" if seed else "run"
            model(numbers(4, length, 4, seed=seed)).mean().backward()
            optimizer.step()
            seen.append([model.scale, model.ready, model.table, model.length, model.mode == "run", model.shift + 0])
        return seen

    members = {"shift": nn.Buffer(torch.zeros(4), persistent=False), "step": nn.Tanh()}
    members["first_shift"] = nn.Buffer(torch.full([4], 0.25), persistent=False)
    captures(Custom(forward, scale=0.0, ready=False, table=None, length=0, mode="run", **members), loop, cluster)


def trimming(model, x):
    model.history.append(model.a(x).sum().item())
    return model.chain(x) * (len(model.history) < 100)


def wording(model, x):
    size = model.a(x).sum().item()
    model.text = f"size {size}"
    return model.chain(x) * size


def branching(model, x):
    model.calls += 1
    return model.chain(x) * (2 if model.calls > 1000 else 1)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (trimming, "adds to `Custom.history`"),
        (wording, "`Custom.text`"),
        (lambda m, x: (setattr(m, "calls", time.time()), m.chain(x))[1], "uses `time`"),
        (branching, "`Custom.calls`"),
        (lambda m, x: (queue.SimpleQueue().put(m.a(x).sum().item()), m.chain(x))[1], "cannot follow"),
        (lambda m, x: (print(m.a(x).sum().item(), file=sys.stderr), m.chain(x))[1], "uses `print`"),
    ],
)
def test_state_that_cannot_be_kept_true_runs_in_pieces(forward, message, cluster):
    def loop(model, optimizer):
        outputs = [model(numbers(4, 4, seed=seed)) for seed in range(3)]
        return outputs, len(model.history), [*model.text.encode()], model.calls if type(model.calls) is int else 0

    _, notes = captures(Custom(forward, history=[], text="", calls=0), loop, cluster)
    assert any("pieces" in note and message in note for note in notes), notes


def test_a_flag_is_set_by_every_call_though_the_first_found_it_set(cluster):
    def marking(model, x):
        model.is_stale = True
        return model.chain(x)

    model = Custom(marking, is_stale=True)
    with planner.parallelize(model, None, cluster(2, kind="test")):
        for seed in range(3):
            model(numbers(4, 4, seed=seed))
            assert model.is_stale is True
            model.is_stale = False


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "wrap",
    [nn.utils.spectral_norm, nn.utils.weight_norm, functools.partial(prune.l1_unstructured, name="weight", amount=0.2)],
)
def test_a_weight_that_a_hook_derives_is_that_of_the_latest_call(wrap, cluster, recwarn):
    def build():
        model = Custom(Custom.chain)
        wrap(model.b)
        return model, sgd(model.parameters(), lr=1.0)

    def loop(model, optimizer):
        seen = []
        for seed in range(4):
            optimizer.zero_grad()
            loss = model(numbers(6, 4, seed=seed)).square().mean()
            (loss + model.b.weight.abs().sum() if seed == 1 else loss).backward()
            optimizer.step()
            seen.append(model.b.weight.detach().clone() if seed else None)
            if seed == 2 and prune.is_pruned(model):
                prune.l1_unstructured(model.b, "weight", 0.4)
        model(numbers(6, 4)).sum().backward()
        unread = model.b.weight
        optimizer.step()
        model(numbers(6, 4))
        return seen, unread.detach(), model.state_dict()

    model, optimizer = build()
    with planner.parallelize(model, optimizer, cluster(2, kind="test"), stages=2, microbatch_size=2):
        assert_same(loop(model, optimizer), loop(*build()))
    assert model.b.weight.isfinite().all()
    assert not [str(each.message) for each in recwarn if each.category is planner.PlannerWarning]
