"""The table of operations, and how a function enters it."""

from collections.abc import Callable
from typing import NamedTuple

SKIPPED = "skipped"
"""What an operation returns where it does not apply. It is not counted as run."""


class Operation(NamedTuple):
    function: Callable
    share: int
    choices: tuple


OPERATIONS = {}


def operation(share, *choices):
    """Register `function(side, *arguments)`. `share` is how often it is drawn; each argument has a list of choices."""

    def register(function):
        OPERATIONS[function.__name__] = Operation(function, share, tuple(list(own) for own in choices))
        return function

    return register
