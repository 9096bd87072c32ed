"""The points at which a script learns something of the training state, for `launch` to record and replay."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from planner.protocol.job_messages import StepOptimizer

T = TypeVar("T")


class Witness:
    """Sees what passes between a script and its workers, and may answer in their place. This one does neither."""

    sees_outputs = False
    """Whether `call` looks at each output, so that none may be put off."""

    def __init__(self) -> None:
        self._thread = threading.local()

    @property
    def inside(self) -> bool:
        """Whether this thread reads for planner's own use, so that the values do not reach the script."""
        return getattr(self._thread, "inside", False)

    @property
    def behind(self) -> bool:
        """Whether it answers in the workers' place, so that they must be given nothing to train on."""
        return False

    @contextmanager
    def own_reads(self) -> Iterator[None]:
        """Surround what fetches values that the script never sees."""
        before, self._thread.inside = self.inside, True
        try:
            yield
        finally:
            self._thread.inside = before

    def call(self, match: Any, run: Callable[[Any], T]) -> T:
        """Give the outputs of a captured call."""
        return run(match)

    def piece(self, match: Any) -> None:
        """Hear that a piece is called. Its results are futures, of which the script learns only by a `reader`."""

    def reader(self, label: str, read: Callable[[], T]) -> Callable[[], T]:
        """Give the function by which the script gets a value that a piece has just made."""
        return read

    def choice(self, label: str, choose: Callable[[], T]) -> T:
        """Give a choice that depends on the plan, and that decides which values of pieces are read."""
        return choose()

    def gradients(self, keys: Collection[str]) -> Collection[str]:
        """While it is `behind`, give those of a backward's weights that would have a gradient."""
        return keys

    def give_up(self, reason: str, *, now: bool = False) -> None:
        """Hear that the script does what no record could answer in the workers' place."""

    def reads(self, keys: Collection[str], parts: Sequence[str]) -> None:
        """Hear that parts of weights are about to be fetched."""

    def norms(self, keys: Collection[str], ask: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Give the norms of gradients."""
        return ask()

    def lets_edit(self, operator: str | None, key: str) -> bool:
        """Whether an edit of a gradient is to reach the workers."""
        return True

    def step(self, entry: StepOptimizer, run: Callable[[], Any]) -> Any:
        """Give what an optimizer's step on the workers returns."""
        return run()

    def step_ended(self) -> None:
        """Hear that an optimizer has stepped, here or on the workers."""

    def facts(self, folder: Path, *, buffers_changed: bool) -> dict[str, Any]:
        """What a snapshot in this folder is to say of the script's course up to its last step."""
        return {}
