"""The model that loops train, its plans, and all that a loop holds."""

import json
import math
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import planner
from planner.spec.profile import GraphRewrite
from tests.support import functions
from tests.support.device import DEVICE
from tests.support.parity import hand_plan, merging, tight

WIDTH = 3
TOLERANCE = 1e-8
LAYOUTS = {
    "3": [["w0"], ["w1"], ["w2"]],
    "2": [["w1"], ["w0"]],
    "1": [["w0"]],
    "v": [["w0"], ["w1"], ["w0"]],
    "1x2": [["w0", "w1"]],
    "2x2,1": [["w0", "w1"], ["w2"]],
    "1,2x2": [["w2"], ["w0", "w1"]],
    "chunked": [["w0"], ["w1"], ["w0"]],
    "split": [["w0"], ["w1"], ["w2"], ["w0"], ["w1"], ["w2"]],
    "split and chunked": [["w0", "w1"], ["w2"]],
    "offloaded": [["w1"], ["w2"]],
    "recomputed": [["w0", "w1"]],
    "tight": [["w2"], ["w0"]],
    "summing": [["w0", "w1"]],
    "summing, recomputed": [["w2", "w0", "w1"]],
}
MERGING = {
    "merging": ([["w0"], ["w1"], ["w0"]], {"microbatch_size": 2, "defer": 1}),
    "merging on replicas": ([["w0", "w1"], ["w2"]], {"microbatch_size": 4, "recompute": True}),
    "merging, split": (
        [["w2"], ["w1"]],
        {"microbatch_size": 3, "form": GraphRewrite(split={"a.weight": (0, 1, WIDTH)})},
    ),
}
"""The layouts of plans for calls of one row."""
SHARDS = {"a.weight": (0, 1, WIDTH), "b.weight": (0, 2, WIDTH)}
REWRITES = {
    "chunked": {"form": GraphRewrite(chunk_loss=True)},
    "split": {"form": GraphRewrite(split=SHARDS)},
    "split and chunked": {"form": GraphRewrite(chunk_loss=True, split=SHARDS), "offloaded": {"w0": 1}},
    "offloaded": {"offloaded": {"w1": 1, "w2": 0.5}},
    "recomputed": {"recompute": True, "recomputed_layers": 2},
    "tight": {},
    "summing": {"microbatch_size": 3},
    "summing, recomputed": {"recompute": True, "recomputed_layers": 2},
}


def numbers(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def batch(seed, rows):
    return numbers(seed, rows, WIDTH), (torch.arange(rows, device=DEVICE) + seed) % WIDTH


def router_loss(scores):
    """Each expert's share of the rows, times its mean probability. The offsets keep rounding from deciding a tie."""
    probabilities = (scores + 0.013 * torch.arange(WIDTH, device=scores.device)).softmax(-1)
    shares = F.one_hot(probabilities.topk(2).indices, WIDTH).to(scores.dtype).mean((0, 1))
    return (shares * probabilities.mean(0)).sum()


class Net(nn.Module):
    """Three layers, the last tied to the first; an unused parameter; buffers that are read, and that are written."""

    def __init__(self, *, normalises=False):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH, bias=bias) for bias in (False, True, False))
        self.c.weight = self.a.weight
        self.unused = nn.Parameter(torch.ones(2))
        self.register_buffer("scale", torch.ones(WIDTH))
        self.register_buffer("calls", torch.zeros(1))
        self.register_buffer("mean", torch.zeros(1))
        self.register_buffer("variance", torch.ones(1))
        self.counts = self.balances = self.logs = self.reports = self.has_summed = False
        self.size, self.log = 0.0, {"total": 0.0, "sizes": []}
        self.normalises = normalises
        """Whether it has a BatchNorm. All of a row is one channel, so that a single row has statistics too."""
        self.function = None
        """The name of a custom autograd Function to apply between the layers."""
        self.to(DEVICE, torch.float64)

    @property
    def may_store(self):
        """Whether a call that raises may have to be repeated in the script's process, for what it stores."""
        return self.logs or self.counts or self.has_summed

    def forward(self, x, labels=None):
        hidden = self.b(self.a(x).tanh())
        if self.function:
            hidden = getattr(functions, self.function).apply(hidden)
        if self.normalises:
            hidden = F.batch_norm(hidden[:, None], self.mean, self.variance, training=self.training, eps=0.1)[:, 0]
        result = self.c(hidden.tanh() * self.scale)
        if labels is not None:
            result = F.cross_entropy(result, labels)
            result = result + router_loss(hidden) if self.balances else result
        if self.training and self.counts:
            self.calls.add_(1)
        if self.logs:
            self.size = result.abs().mean().item()
            self.log["total"] += self.size
            self.log["sizes"].append(self.size)
        return {"loss": result, "wide": hidden.repeat(1, 2**15)} if self.reports else result


class Arena:
    """Three workers, a folder for checkpoints, and a plan for each layout, all edited from one profile."""

    def __init__(self, cluster, folder, workers=()):
        """The `workers` of the cluster are there to be crashed."""
        self.workers = workers
        self.cluster = cluster | {"default_link": {"bandwidth": "1Gbit/s", "latency": "0.1ms"}}
        self.folder = Path(folder)
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())
        profile = planner.profile(model, batch(0, 6), {}, self.cluster, optimizer=optimizer, microbatch_size=2)
        planner.solve(profile, self.cluster, microbatch_size=2).save(self.folder / "plan.json")
        self._solved = json.loads((self.folder / "plan.json").read_text()) | {"options": {}}  # It is no consent.
        self._rewritten = {}

    def plan(self, layout, schedule):
        if layout in MERGING:
            if layout not in self._rewritten:
                groups, fields = MERGING[layout]
                self._rewritten[layout] = merging(hand_plan(Net(), batch(0, 1), self.cluster, groups, **fields))
            return self._rewritten[layout]
        if layout in REWRITES:
            if layout not in self._rewritten:
                model = Net(normalises=layout.startswith("summing"))
                self._rewritten[layout] = hand_plan(
                    model, batch(0, 6), self.cluster, LAYOUTS[layout], **REWRITES[layout]
                )
            plan = self._rewritten[layout].model_copy(update={"schedule": schedule})
            return tight(plan, 3) if layout == "tight" else plan
        groups, count = LAYOUTS[layout], len(self._solved["profile"]["layers"])
        bounds = [count * index // len(groups) for index in range(len(groups) + 1)]
        stages = [{"devices": group, "layers": bounds[i : i + 2]} for i, group in enumerate(groups)]
        return planner.Plan.load(self._solved | {"stages": stages, "schedule": schedule})


class Side:
    """What a user's loop holds. Without an arena it is plain PyTorch, and `leader` is the side that acts before it."""

    def __init__(self, arena=None, leader=None):
        self.arena, self.leader = arena, leader
        self.model, self.outside = Net(), nn.Linear(WIDTH, WIDTH, bias=False).to(DEVICE, torch.float64)
        self.pipe = None
        self.parallel = self.called = False
        """Whether `parallelize`, and after it the model, were called. They are the same on both sides."""
        self.step_on = None
        self.optimizers, self.schedulers = [], []
        self.known = weakref.WeakSet()
        self.given = []
        """The optimizers that were passed or have stepped, which a checkpoint covers."""
        self.losses = []
        """Those that wait for their backward."""
        self.references = []
        self.saved = {}
        """Whether the full disk stopped the last operation that met one."""
        self.batches = 0

    def next_batch(self, rows):
        self.batches += 1
        return batch(self.batches, rows)

    def parameters(self, which="all"):
        if which == "all":
            return list(self.model.parameters())
        if which == "with_outside":
            return [*self.model.parameters(), self.outside.weight]
        if which in ("matrices", "vectors"):
            return [p for p in self.model.parameters() if (p.ndim == 2) == (which == "matrices")]
        return [self.model.get_parameter(which)]

    def tensors(self, target, which):
        """Weights, gradients or buffers."""
        if target == "buffer":
            return [self.model.scale]
        if target == "weight":
            return self.parameters(which)
        return [p.grad for p in self.parameters(which) if p.grad is not None]

    def will_change(self, target):
        """Drop the losses whose backward a change of `target` would make invalid."""
        if target != "grad":
            self.losses.clear()

    def hold(self, form, target, reference):
        self.references = [*self.references[-3:], (form, target, reference)]

    def close(self):
        self.losses.clear()
        pipe, self.pipe, self.parallel, self.called, self.step_on = self.pipe, None, False, False, None
        if pipe is not None:
            pipe.close()

    def look(self, results):
        """All that can be seen, as plain numbers by (kind, name). References come first, before a read mends them."""
        seen = {}
        for index, (form, target, reference) in enumerate(self.references):
            _flatten(seen, f"reference ({form} of {target})", str(index), reference)
        for name, result in results:
            _flatten(seen, f"result of {name}", str(len(seen)), result)
        for name, p in [*self.model.named_parameters(), ("outside", self.outside.weight)]:
            _flatten(seen, "weight", name, p)
            _flatten(seen, "gradient", name, p.grad)
            _flatten(seen, "requires_grad", name, p.requires_grad)
        _flatten(seen, "buffer", "", dict(self.model.named_buffers()))
        _flatten(seen, "stored number", "", [self.model.size, self.model.log])
        for index, optimizer in enumerate(self.optimizers):
            state, kind = optimizer.state_dict(), type(optimizer).__name__
            _flatten(seen, f"state of {kind}", str(index), state["state"])
            # torch's `load_state_dict` adds this default as a side effect, and `pipe.load` does not.
            groups = [{"differentiable": False} | group for group in state["param_groups"]]
            _flatten(seen, f"param_groups of {kind}", str(index), groups)
        return seen


def _flatten(seen, kind, name, value):
    if isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _flatten(seen, kind, f"{name}/{key}", item)
    elif isinstance(value, (torch.Tensor, np.ndarray)):
        with torch.no_grad():
            own = value.clone() if isinstance(value, torch.Tensor) else value
        seen[kind, name] = [str(own.dtype), tuple(own.shape), *own.reshape(-1).tolist()]
    else:
        seen[kind, name] = [value]


def agree(actual, expected):
    """Whether two entries of `Side.look` are the same up to rounding. One that is missing is None."""
    if actual is None or expected is None or len(actual) != len(expected):
        return False
    return all(
        math.isclose(a, b, rel_tol=TOLERANCE, abs_tol=TOLERANCE) if type(a) is type(b) is float else a == b
        for a, b in zip(actual, expected, strict=True)
    )
