"""The operations on calls of one row and one length, which the layouts in `MERGING` run several at a time."""

import contextlib

import torch

from tests.support.device import ON_A_CARD
from tests.support.loops.operations import reopen
from tests.support.loops.registry import SKIPPED, operation
from tests.support.loops.state import MERGING

BETWEEN = ["nothing", "nothing", "read", "drop", "twice", "two_rows", "evaluate", "gradient", "bad_label"]


def _rows(side, count, between):
    """Each call has its own weight in the sum. `between` happens after the second, and is given its loss."""
    losses, seen = [], None
    for index in range(count):
        losses.append(side.model(*side.next_batch(1)))
        side.called = side.parallel
        (losses[-1] / (index + 1)).backward(retain_graph=index == 1)
        seen = between(losses[-1]) if index == 1 else seen
    return [loss.detach() for loss in losses], seen


@operation(2, list(MERGING), [3, 5])
def plan_for_single_rows(side, layout, count):
    reopen(side, "at_once", layout, "1f1b", "first", None)
    return accumulate_rows(side, count, "nothing")


@operation(10, [2, 3, 5, 7], BETWEEN)
def accumulate_rows(side, count, what):
    def between(loss):
        x, labels = side.next_batch(2 if what == "two_rows" else 1)
        if what == "read":
            return loss.item()
        if what == "gradient":
            return None if side.model.b.bias.grad is None else side.model.b.bias.grad.clone()
        if what == "twice" and not (side.model.counts or side.model.normalises):
            loss.backward()
        elif what == "two_rows":
            side.model(x, labels).backward()
        elif what in ("drop", "evaluate"):
            with torch.set_grad_enabled(what == "drop"):
                return side.model(x, labels).detach()
        elif what == "bad_label" and not (ON_A_CARD and (side.model.may_store or not side.pipe)):
            with contextlib.suppress(IndexError):
                side.model(x, labels + 99).backward()
        return None

    return _rows(side, count, between)


@operation(1, [3, 5], [0, 1])
def accumulate_rows_through_a_crash(side, count, victim):
    arena = (side.leader or side).arena
    if not (arena and arena.workers):
        return SKIPPED
    return _rows(side, count, lambda _: arena.workers[victim].crash() if side.pipe else None)
