"""Loops that skip a bad batch by catching the error that PyTorch raises for it."""

from tests.support.device import ON_A_CARD
from tests.support.loops.registry import SKIPPED, operation


@operation(6, [0, 1, 3], ["label", "negative label", "width"], ["call", "backward", "read"])
def skip_a_batch(side, place, fault, guarded):
    """Accumulate over four batches, one of them bad. The `try` reaches from the call to `guarded`."""
    if ON_A_CARD:  # A device-side assert would end this process's use of the card.
        return SKIPPED
    side.losses.clear()
    seen = []
    for index in range(4):
        x, labels = side.next_batch(1 + (side.batches + index) % 3)
        if index == place and fault == "width":
            x = x[:, :-1]
        elif index == place:
            labels[-1] = 99 if fault == "label" else -1
        try:
            loss = side.model(x, labels) / 4
            side.called = side.parallel
            if guarded != "call":
                loss.backward()
            seen += [loss.item()] if guarded == "read" else []
        except (IndexError, RuntimeError) as error:
            seen.append((index, isinstance(error, IndexError)))
            continue
        if guarded == "call":
            loss.backward()
    return seen
