"""The operations on state that a hook reads beyond Python's objects."""

import array

from tests.support.loops.registry import operation


class Scale:
    """A forward hook whose factor lies in a block of memory."""

    def __init__(self):
        self.factor = array.array("d", [1])

    def __call__(self, module, args, output):
        return output * self.factor[0]


@operation(2, [0.5, 1.0])
def scale_from_memory(side, factor):
    side.losses.clear()
    if not hasattr(side.model.b, "scale_hook"):
        side.model.b.scale_hook = Scale()
        side.model.b.register_forward_hook(side.model.b.scale_hook)
    side.model.b.scale_hook.factor[0] = factor
