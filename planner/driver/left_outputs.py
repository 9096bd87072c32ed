"""The large results that a training call does not bring back, such as logits, and what it takes to get them later."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection
from dataclasses import replace

import torch

from planner.driver.call import Call
from planner.driver.driver import Driver
from planner.protocol.job_messages import ReadKept

_NUMBERS = itertools.count()


class LeftOutputs:
    """Holds a call's batch for as long as the script could read one of these results."""

    def __init__(self, call: Call, names: Collection[str], mark: tuple[float, int]) -> None:
        """`mark` is the journal's, from before the call."""
        call.settings = replace(call.settings, number=next(_NUMBERS))
        call.entry = replace(call.entry, call=call.settings)
        self.call, self.names, self.mark = call, set(names), mark
        call.left = weakref.ref(self)

    def read(self, driver: Driver) -> dict[str, torch.Tensor] | None:
        """Fetch the results from the workers that have kept them. None, if another call has come since."""
        number, results = self.call.settings.number, self.call.pre_post.program.results
        if number not in driver.dispatcher.kept:
            return None
        answers = driver.queue.ask_one(dict.fromkeys(driver.plan.devices, ReadKept(number))).values()
        made = sorted((item for answer in answers for item in answer.items()), key=lambda item: item[0])
        pieces = {name: [values[name] for _, values in made if name in values] for name in self.names}
        if not all(pieces.values()):
            return None
        return {name: torch.cat(each, results[name].dim) for name, each in pieces.items()}
