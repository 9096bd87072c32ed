"""The operations that have calls run in pieces, and that strike a worker between two of them."""

import numpy as np

from tests.support.loops.operations import train
from tests.support.loops.registry import SKIPPED, operation


def draws(module, inputs):
    """It cannot be captured, and leaves the activation on the workers."""
    np.random.rand()


def touches(module, inputs):
    return inputs[0] * float(np.cos(inputs[0].detach().cpu().numpy()).mean())


def halves(module, input_gradients, output_gradients):
    return tuple(None if each is None else each / 2 for each in input_gradients)


_HOOKS = {"draws": draws, "touches": touches, "halves": halves}


def _remove_hooks(module):
    tables = module._forward_pre_hooks, module._backward_hooks
    own = [(table, key) for table in tables for key, hook in table.items() if hook in _HOOKS.values()]
    for table, key in own:
        del table[key]
    return bool(own)


@operation(8, _HOOKS)
def toggle_pieces(side, kind):
    """The hook stays for later loops too, until it is toggled again."""
    side.losses.clear()
    if not _remove_hooks(side.model.c):
        register = (
            side.model.c.register_full_backward_hook if kind == "halves" else side.model.c.register_forward_pre_hook
        )
        register(_HOOKS[kind])


@operation(1, ["forward", "backward"], [0, 1])
def crash_between_pieces(side, when, victim):
    arena = (side.leader or side).arena
    # Plain PyTorch refuses a write in place to the output of a module with a backward hook.
    if not (arena and arena.workers) or side.model.function == "NamedDoubled":
        return SKIPPED
    left = [arena.workers[victim].crash] if side.pipe else []

    def strike(*_):
        while left:
            left.pop()()

    # The first hook has the model opened, so the second runs between two pieces, and not in a capture.
    with (
        side.model.b.register_full_backward_pre_hook(strike if when == "backward" else lambda *_: None),
        side.model.c.register_forward_pre_hook(strike if when == "forward" else lambda *_: None),
    ):
        return train(side, "inside", 5)
