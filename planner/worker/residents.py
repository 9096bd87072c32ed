"""The tensors that stay on a worker from one call to the next, such as a key-value cache.

One that several micro-batches have made stays in their parts, until something needs other rows of it.
"""

from __future__ import annotations

from typing import Dict, List, Tuple, Union

import torch

from planner.program.batch import Values
from planner.protocol.job_messages import Residence

Resident = Union[torch.Tensor, Tuple[int, List[int], List[torch.Tensor]]]
"""A tensor; or the dimension along which it is in parts, the rows of each, and the parts."""


class ResidentStore(Dict[int, Resident]):
    """The residents of one job, by their numbers."""

    def whole(self, number: int) -> torch.Tensor:
        """A resident as one tensor."""
        if isinstance(found := self[number], tuple):
            found = self[number] = torch.cat(found[2], found[0])
        return found

    def take(self, residence: Residence, microbatch: int) -> Values:
        """The feeds that a micro-batch finds here."""
        if not residence.rows:
            return dict(zip(residence.takes, map(self.whole, residence.taken)))
        feeds, rows = {}, residence.rows
        for name, number in zip(residence.takes, residence.taken):
            found, dim = self[number], residence.dims.get(name)
            if isinstance(found, tuple) and found[:2] == (dim, rows):
                feeds[name] = found[2][microbatch]
            elif dim is None:
                feeds[name] = self.whole(number)
            else:
                each = (whole := self.whole(number)).shape[dim] // sum(rows)
                feeds[name] = whole.narrow(dim, each * sum(rows[:microbatch]), each * rows[microbatch])
        return feeds

    def leave(self, residence: Residence, microbatch: int, outputs: Values) -> None:
        """Keep a micro-batch's results. They come in the order of the micro-batches."""
        for name, number in zip(residence.leaves, residence.left):
            if not residence.rows:
                self[number] = outputs[name]
            else:
                before = self[number][2] if microbatch else []
                self[number] = residence.dims[name], residence.rows, [*before, outputs[name]]
