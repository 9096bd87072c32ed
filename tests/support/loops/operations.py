"""The operations on calls, optimizers, checkpoints and errors. What one returns is compared after its burst."""

import contextlib
import copy
import io
import resource

import torch
from torch.nn import functional as F

import planner
from tests.support.device import ON_A_CARD
from tests.support.loops.optimizers import OPTIMIZERS, SEPARABLE, Averaging, Guarded, StepRefused, Trusting
from tests.support.loops.registry import SKIPPED, operation
from tests.support.loops.state import LAYOUTS, batch, numbers

ROWS = [4, 2, 3, 5, 6]
LOSSES = ["inside"] * 16 + ["penalty_before", "penalty_after", "outside", "module_after"] * 2 + ["module_before"]
GROUPS = ["all", "all", "with_outside", "matrices", "vectors"]
PLACES = [list(LAYOUTS), ["1f1b", "gpipe"], ["first"] * 4 + ["list", "none"], [None] * 4 + ["workers", "driver"]]


# Beginning and ending


@operation(0, range(100), OPTIMIZERS, ["all", "all", "all", "with_outside", "split", "twice"], OPTIMIZERS)
def start(side, seed, kind, groups, second_kind):
    """Begin a loop, with new weights and optimizers."""
    side.losses, side.references, side.optimizers, side.schedulers, side.batches = [], [], [], [], seed
    side.known.clear()
    side.model.function, side.model.balances, side.model.logs = None, False, False
    side.model.log["sizes"].clear()
    for module in (side.model, side.outside):
        module.train().requires_grad_().zero_grad()
        with torch.no_grad():
            for index, tensor in enumerate([*module.parameters(), *module.buffers()]):
                tensor.copy_(0.7 * numbers(1000 + seed + index, *tensor.shape))
    side.model.variance.abs_()
    first, second = {"split": ("matrices", "vectors"), "twice": ("all", "all")}.get(groups, (groups, None))
    new_optimizer(side, kind, first, "add")
    if second:
        new_optimizer(side, second_kind, second, "add")


@operation(0, *PLACES)
def parallelize(side, layout, schedule, passed, step_on):
    if side.parallel:
        return SKIPPED
    separable = {make.func for make in SEPARABLE.values()}
    if step_on == "workers" and any(type(optimizer) not in separable for optimizer in side.optimizers):
        step_on = None
    given = {"first": side.optimizers[:1], "list": list(side.optimizers), "none": []}[passed]
    side.parallel, side.step_on, side.known = True, step_on, type(side.known)(given)
    side.given = given
    side.losses.clear()
    side.saved.pop("pipe", None)
    side.model.counts = schedule == "gpipe" and not layout.startswith("summing")
    side.model.normalises = layout.startswith("summing")
    if side.arena:
        optimizer = given if passed == "list" else next(iter(given), None)
        options = {"plan": side.arena.plan(layout, schedule)} | ({"step_on": step_on} if step_on else {})
        side.pipe = planner.parallelize(side.model, optimizer, side.arena.cluster, **options)


@operation(1, ["at_once", "after_a_step", "without_closing"], *PLACES)
def reopen(side, when, *place):
    if when == "without_closing":  # `parallelize` then replaces the pipeline.
        side.parallel = side.called = False
    else:
        side.close()
    if when == "after_a_step":
        train(side, "inside", 4)
    parallelize(side, *place)


@operation(1, [1, 2, 3])
def replan(side, stages):
    if not side.called:
        return SKIPPED
    side.losses.clear()
    if side.pipe:
        side.pipe.replan(stages=stages)


# Calls and backwards


def _penalty(side):
    return 0.05 * sum(p.square().sum() for p in side.parameters())


def _loss(side, form, x, labels):
    before = _penalty(side) if form == "penalty_before" else None
    if form in ("outside", "module_after"):
        logits = side.model(x)
        loss = F.cross_entropy(side.outside(logits) if form == "module_after" else logits, labels)
    else:
        loss = side.model(side.outside(x) if form == "module_before" else x, labels)
    side.called = side.parallel
    if form == "penalty_after":
        return loss + _penalty(side)
    return loss if before is None else before + loss


@operation(20, LOSSES, ROWS)
def call(side, form, rows):
    side.losses.append(_loss(side, form, *side.next_batch(rows)))
    return side.losses[-1].detach()


@operation(30, ["last", "first", "sum", "twice"], [1.0, 0.25])
def backward(side, which, scale):
    while len(side.losses) < (2 if which == "sum" else 1):
        call(side, "inside", 4)
    loss = side.losses.pop(0 if which == "first" else -1)
    if which == "sum":
        loss = loss + side.losses.pop()
    if which == "twice":
        loss.backward(retain_graph=True)
    (loss if scale == 1 else loss * scale).backward()


@operation(5, ROWS)
def drop_loss(side, rows):
    call(side, "inside", rows)
    side.losses.pop(0)


@operation(30, LOSSES, ROWS)
def train(side, form, rows):
    """One ordinary iteration."""
    zero_grad(side, "model", True)
    loss = call(side, form, rows)
    side.losses.pop().backward()
    return loss, step(side, "all")


@operation(4, ["eval", "eval", "eval", "no_grad"], ROWS)
def evaluate(side, mode, rows):
    side.model.train(mode != "eval")
    with torch.no_grad():
        loss = _loss(side, "inside", *side.next_batch(rows))
    side.model.train()
    return loss


@operation(3, ["b.bias", "b.bias", "a.weight"])
def toggle_frozen(side, name):
    side.losses.clear()
    (p,) = side.parameters(name)
    p.requires_grad_(not p.requires_grad)


@operation(3, ["Reversed", "NamedDoubled", "Clamped", "NamedClamped", "NamedAveraged"])
def use_function(side, name):
    """Traced and called by name: with a view, a write in place, a backward that is not linear, and one that mixes."""
    side.losses.clear()
    side.model.function = name


# Optimizers


@operation(8, OPTIMIZERS, GROUPS, ["replace", "add"])
def new_optimizer(side, kind, which, how):
    if side.step_on == "workers" and kind not in SEPARABLE:
        kind = "guarded"
    kept = side.optimizers[-1:] if how == "add" else []
    side.schedulers = [scheduler for scheduler in side.schedulers if scheduler.optimizer in kept]
    side.optimizers = [*kept, OPTIMIZERS[kind](side.parameters(which))]
    side.saved.clear()


def _step(side, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = _loss(side, "penalty_after", *batch(0, 4))
        loss.backward()
        return loss

    side.losses.clear()
    if optimizer not in side.known:
        side.known.add(optimizer)
        side.saved.pop("pipe", None)
    try:
        return optimizer.step(closure).detach() if isinstance(optimizer, torch.optim.LBFGS) else optimizer.step()
    except (StepRefused, TypeError, planner.WorkerError) as error:
        if isinstance(error, planner.WorkerError) and not (side.step_on == "workers" and type(optimizer) is Guarded):
            raise
        if isinstance(error, TypeError) and type(optimizer) is not Trusting:
            raise
        return "raised"


@operation(30, ["all", "all", "first", "last"])
def step(side, which):
    chosen = {"all": side.optimizers, "first": side.optimizers[:1], "last": side.optimizers[-1:]}[which]
    return [_step(side, optimizer) for optimizer in chosen]


@operation(10, ["model", "optimizer"], [True, False])
def zero_grad(side, through, set_to_none):
    for owner in [side.model, side.outside] if through == "model" else side.optimizers:
        owner.zero_grad(set_to_none=set_to_none)


@operation(8, ["steps", "cosine"])
def schedule(side, kind):
    if not side.schedulers:
        schedulers, optimizer = torch.optim.lr_scheduler, side.optimizers[0]
        cosine = kind == "cosine"
        side.schedulers = [
            schedulers.CosineAnnealingLR(optimizer, 20) if cosine else schedulers.StepLR(optimizer, 1, 0.8)
        ]
        side.saved.clear()
    side.schedulers[0].step()


@operation(3)
def add_param_group(side):
    optimizer = side.optimizers[-1]
    taken = {id(p) for group in optimizer.param_groups for p in group["params"]}
    rest = [p for p in side.parameters("with_outside") if id(p) not in taken]
    if not rest or side.schedulers or isinstance(optimizer, torch.optim.LBFGS):
        return SKIPPED
    optimizer.add_param_group({"params": rest, "lr": 0.03})
    side.saved.clear()


@operation(5)
def edit_state(side):
    states = [state for optimizer in side.optimizers for state in optimizer.state.values()]
    tensors = [value for state in states for value in state.values() if torch.is_tensor(value) and value.ndim]
    for tensor in tensors:
        tensor.mul_(0.5)
    return None if tensors else SKIPPED


@operation(6, ["eval", "train"])
def switch_optimizer(side, mode):
    chosen = [optimizer for optimizer in side.optimizers if isinstance(optimizer, Averaging)]
    if not chosen:
        return SKIPPED
    side.losses.clear()
    for optimizer in chosen:
        getattr(optimizer, mode)()


@operation(8, ["operator", "data", "foreach"])
@torch.no_grad()
def update_by_hand(side, form):
    parameters = [p for p in side.parameters() if p.grad is not None]
    if not parameters:
        return SKIPPED
    side.losses.clear()
    if form == "foreach":
        torch._foreach_add_(parameters, [p.grad for p in parameters], alpha=-0.1)
    else:
        for p in parameters:
            target = p.data if form == "data" else p
            target -= 0.1 * p.grad


# Saving and loading


def _in_a_checkpoint(side):
    """The model's parameters, and the one outside it if an optimizer that the pipeline knows has that."""
    known = [*side.given, *(own for own in side.optimizers if own in side.known)]
    trained = {id(p) for optimizer in known for group in optimizer.param_groups for p in group["params"]}
    return [*side.parameters(), *(p for p in side.outside.parameters() if id(p) in trained)]


@operation(8, ["pipe", "state_dict"])
def save(side, how):
    if how == "pipe" and side.pipe:
        side.saved[how] = side.arena.folder / "checkpoint"
        side.pipe.save(side.saved[how])
        return
    states = [own.state_dict() if how != "pipe" or own in side.known else None for own in side.optimizers]
    values = [(p.detach(), p.grad) for p in _in_a_checkpoint(side)] if how == "pipe" else []
    side.saved[how] = copy.deepcopy((side.model.state_dict(), states, values))


@operation(10, ["pipe", "state_dict"])
def load(side, how):
    """Where nothing is saved, it saves and trains first. A checkpoint is kept only while its optimizers are."""
    if how not in side.saved:
        save(side, how)
        train(side, "inside", 4)
        if how not in side.saved:
            return SKIPPED
    side.losses.clear()
    if how == "pipe":
        # Plain PyTorch has no such call, so nothing says whether it fills the old gradients or makes new ones.
        side.references = [reference for reference in side.references if reference[1] != "grad"]
        if side.pipe:
            side.pipe.load(side.saved[how])
            return None
    weights, states, values = copy.deepcopy(side.saved[how])
    side.model.load_state_dict(weights)
    for optimizer, state in zip(side.optimizers, states, strict=True):
        if state is not None:
            optimizer.load_state_dict(state)
    for p, (weight, grad) in zip(_in_a_checkpoint(side), values, strict=False):
        p.detach().copy_(weight)
        p.grad = grad


@operation(5, ["deepcopy", "torch.save"])
def copy_model(side, how):
    file = io.BytesIO()
    if how == "deepcopy":
        other = copy.deepcopy(side.model)
    else:
        torch.save(side.model, file)
        other = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    return other(*batch(0, 2)).detach(), other.state_dict(), b"planner" in file.getvalue()


# Exceptions


@operation(4, ROWS)
def bad_label(side, rows):
    if ON_A_CARD and (side.model.normalises or side.model.may_store):  # The plain side cannot run as far as the error.
        return SKIPPED
    x, labels = side.next_batch(rows)
    labels[-1] = 99
    if ON_A_CARD and not side.pipe:  # A device-side assert would end this process's use of the card.
        return "raised"
    try:
        return side.model(x, labels).item()
    except IndexError:
        return "raised"


@operation(4, [-1, 0, 1])
def refused_step(side, index):
    """One gradient is huge, the optimizer raises, and the loop goes on without that step."""
    if not isinstance(side.optimizers[-1], Guarded):
        new_optimizer(side, "guarded", "all", "replace")
    backward(side, "last", 1.0)
    parameters = side.optimizers[-1].param_groups[0]["params"]
    p = parameters[index]
    p.grad = torch.full(p.shape, 1e6, dtype=p.dtype, device=p.device)
    result = step(side, "last")
    p.grad = None
    return result


@contextlib.contextmanager
def no_space():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@operation(6, ["call", "backward", "step"])
def full_disk(side, during):
    if not side.called or (during == "step" and isinstance(side.optimizers[0], torch.optim.LBFGS)):
        return SKIPPED
    if during == "step" and side.optimizers[0] not in side.known:
        step(side, "first")
    x, labels = side.next_batch(4)
    loss = None if during == "call" else _loss(side, "inside", x, labels)
    if during == "step":
        loss.backward()
        side.losses.clear()
    attempt = {
        "call": lambda: side.losses.append(_loss(side, "inside", x, labels)),
        "backward": lambda: loss.backward(retain_graph=True),
        "step": lambda: step(side, "first"),
    }[during]
    if side.pipe:
        # A call that uses further weights needs a snapshot, and so is refused until there is room.
        with contextlib.suppress(*[planner.ConfigError] * (during == "call")), no_space():
            return attempt()
    return attempt()
