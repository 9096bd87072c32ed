"""The operations on calls that overlap: several in a row, with exceptions and faults between them."""

import contextlib
import os
import signal
import threading
import time

import torch

from tests.support.device import ON_A_CARD
from tests.support.loops.registry import SKIPPED, operation

READS = ["never", "never", "before", "after", "one_behind"]


@operation(8)
def toggle_counting(side):
    """A call that writes to a buffer blocks."""
    side.losses.clear()
    side.model.counts = not side.model.counts


def _calls(side, count, read, between=lambda: None):
    total, seen, last = 0, [], None
    for index in range(count):
        batch = side.next_batch(1 + (side.batches + index) % 3)
        loss = side.model(*batch) / count
        side.called = side.parallel
        seen += [loss.item()] if read == "before" else []
        seen += [last.item()] if read == "one_behind" and index else []
        loss.backward()
        seen += [loss.item()] if read == "after" else []
        total, last = total + loss.detach(), loss
        if index == count // 2 - 1:
            between()
    return total, seen


@operation(24, [2, 3, 5], READS)
def accumulate(side, count, read):
    return _calls(side, count, read)


@operation(2, [2, 4], READS, ["train", "evaluate"])
def accumulate_past_a_large_batch(side, count, read, use):
    """Under the layout `tight`, it outgrows the plan."""
    losses = []

    def large_call():
        with torch.set_grad_enabled(use == "train"):
            losses.append(side.model(*side.next_batch(120)))
        if use == "train":
            losses[0].backward()

    return _calls(side, count, read, large_call), losses[0].detach()


@operation(2, [2, 4], READS)
def accumulate_past_an_error(side, count, read):
    def bad_call():
        x, labels = side.next_batch(2)
        labels[-1] = 99
        if ON_A_CARD and (side.model.may_store or not side.pipe):  # A device-side assert ends the use of a card.
            return
        with contextlib.suppress(IndexError):
            side.model(x, labels).backward()

    return _calls(side, count, read, bad_call)


@operation(4, [2, 4], [0.0, 0.001, 0.004])
def accumulate_and_interrupt(side, count, delay_s):
    """Ctrl-C, at some moment while the loop waits for the gradients."""
    found = _calls(side, count, "never")
    if side.pipe:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs begin with it ignored.
        timer = threading.Timer(delay_s, os.kill, [os.getpid(), signal.SIGINT])
        with contextlib.suppress(KeyboardInterrupt):
            timer.start()
            side.model.b.weight.grad is None or side.model.b.weight.grad.clone()
            time.sleep(30)
        timer.join()
    return found


@operation(1, [2, 4], READS, [0, 1])
def accumulate_through_a_crash(side, count, read, victim):
    arena = (side.leader or side).arena
    if not (arena and arena.workers):
        return SKIPPED
    return _calls(side, count, read, arena.workers[victim].crash if side.pipe else lambda: None)
