"""Draws runs of loops, applies them to both sides, and tells where the sides part."""

import contextlib
import itertools
import re
import warnings
from collections import Counter
from dataclasses import dataclass, field

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.support.loops import (  # noqa: F401  They fill the registry.
    accumulating,
    derivatives,
    edits,
    like_blocks,
    merging,
    operations,
    outside,
    pieces,
    routes,
    skipping,
    stored_numbers,
    unbroken,
    whole_batch,
)
from tests.support.loops.registry import OPERATIONS, SKIPPED
from tests.support.loops.state import Side, agree

ACTIONS_PER_LOOP = 3
"""Beside the one that starts it."""
LOOPS_PER_RUN = [1, 1, 4, 16, 24]
RUNS_PER_SEED = 9
"""From its tenth example on, hypothesis mostly varies earlier ones a little, which would repeat whole loops."""


class Failure(AssertionError):
    """The twin raised, or silently differs from plain PyTorch. `kind` is the same for failures that look alike."""

    def __init__(self, kind, detail, loops, *, silent):
        super().__init__(f"{kind}\n{detail}\n{listing(loops)}")
        self.kind, self.detail, self.loops, self.silent = kind, detail, loops, silent


def listing(loops):
    """The actions of `loops`, as the Python list that `replay` takes."""
    return "\n".join(["[", *(f"    {action!r}," for loop in loops for action in loop), "]"])


@dataclass
class Tally:
    """What really ran. A loop counts when it has had all its actions or has failed, and was not run before."""

    loops: set = field(default_factory=set)
    fresh_loops: int = 0
    failed_loops: int = 0
    actions: int = 0
    operations: Counter = field(default_factory=Counter)


class Twins:
    """A pipelined model and a plain one, which take the same actions."""

    def __init__(self, arena, tally=None):
        self.twin = Side(arena)
        self.plain = Side(leader=self.twin)
        self.tally = tally or Tally()
        self.loops = []

    def act(self, action):
        """Apply a burst of operations to each side, then compare all that can be seen. Raises `Failure`."""
        if action[0][0] == "start":
            self.loops.append([])
        self.loops[-1].append(action)
        self.tally.actions += 1
        actual, expected = [], []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name, *arguments in action:
                with self._blame(name):
                    actual.append((name, OPERATIONS[name].function(self.twin, *arguments)))
                expected.append((name, OPERATIONS[name].function(self.plain, *arguments)))
                self.tally.operations[name] += expected[-1][1] is not SKIPPED
            with self._blame("reading"):
                seen = self.twin.look(actual)
            self._compare(seen, self.plain.look(expected))

    def close(self):
        """Close the pipeline, which must leave the same model as well."""
        with warnings.catch_warnings(), self._blame("close"):
            warnings.simplefilter("ignore")
            self.twin.close()
            seen = self.twin.look([])
        self._compare(seen, self.plain.look([]), " after close()")

    def abandon(self):
        """Free the workers. An error here would hide the failure that came before it."""
        with contextlib.suppress(Exception):
            self.twin.close()

    def _compare(self, actual, expected, when=""):
        for key in expected | actual:
            if not agree(actual.get(key), expected.get(key)):
                detail = f"{' '.join(key)} is {actual.get(key)}, and in plain PyTorch {expected.get(key)}"
                if not when and key[0] in ("weight", "gradient", "buffer"):
                    when = f" after a burst that ends in {self.loops[-1][-1][-1][0]}"
                raise Failure(f"wrong {key[0]}{when}", detail, self.loops, silent=True)

    @contextlib.contextmanager
    def _blame(self, name):
        try:
            yield
        except Exception as error:
            gist = re.sub(r"\d+", "N", str(error).partition("\n")[0])[:60]
            raise Failure(f"{type(error).__name__}: {gist}", f"in {name}: {error}", self.loops, silent=False) from error


def replay(arena, actions):
    """Run a list that a failure printed, on a new pipeline."""
    twins = Twins(arena)
    try:
        for action in actions:
            twins.act(action)
        twins.close()
    finally:
        twins.abandon()


def _drawn(name):
    return st.tuples(st.just(name), *map(st.sampled_from, OPERATIONS[name].choices))


def _starts():
    early = st.lists(_drawn("hold"), max_size=1)
    first = st.sampled_from([[("backward", "last", 1.0)], [("train", "inside", 6)], []])
    parts = st.tuples(_drawn("start"), early, _drawn("parallelize"), first)
    return parts.map(lambda drawn: [drawn[0], *drawn[1], drawn[2], *drawn[3]])


def _bursts():
    strategies = {name: _drawn(name) for name in OPERATIONS}
    names = sorted(OPERATIONS, key=lambda name: (-OPERATIONS[name].share, name))
    one = st.sampled_from([name for name in names for _ in range(OPERATIONS[name].share)]).flatmap(strategies.get)
    return st.lists(one, min_size=1, max_size=5)


STARTS, BURSTS = _starts(), _bursts()


class Loops(RuleBasedStateMachine):
    """One run. It has one rule, since hypothesis would draw several alike, whatever they cost."""

    def __init__(self, arena, tally, on_failure, enough, scale):
        super().__init__()
        self.scale = scale
        self.twins, self.tally, self.on_failure, self.enough = Twins(arena, tally), tally, on_failure, enough
        self.loops_left = self.actions_left = 0

    @initialize(loops=st.sampled_from(LOOPS_PER_RUN))
    def begin(self, loops):
        self.loops_left = 1 + (loops - 1) * self.scale

    @rule(data=st.data())
    def act(self, data):
        """Take a burst, and before it start a loop if none is under way."""
        if not self.loops_left:
            return
        try:
            if not self.actions_left:
                repeats_a_failure = self.on_failure is None and self.tally.failed_loops
                if self.enough() and not repeats_a_failure:
                    self.loops_left = 0
                    return
                self.actions_left = ACTIONS_PER_LOOP
                self.twins.act(data.draw(STARTS))
            self.twins.act(data.draw(BURSTS))
            self.actions_left -= 1
            if not self.actions_left:
                self.loops_left -= 1
                if not self.loops_left:
                    self.twins.close()
                self._count_loop()
        except Failure as failure:
            self.loops_left = 0
            self.tally.failed_loops += 1
            self._count_loop()
            self.twins.abandon()
            if self.on_failure is None:
                raise
            self.on_failure(failure)

    def teardown(self):
        self.twins.abandon()

    def _count_loop(self):
        text = repr(self.twins.loops[-1])
        self.tally.fresh_loops += len(self.twins.loops) == 1 and text not in self.tally.loops
        self.tally.loops.add(text)


def search(arena, seed, loops, tally, *, shrink=True, on_failure=None, progress=lambda: None, scale=1):
    """Draw loops from `seed` until `tally` has `loops` of them. `progress()` is called between loops.

    A `Failure` is raised, unless `on_failure` is there to take it. `scale` makes the runs longer.
    """
    settings = hypothesis.settings(
        max_examples=RUNS_PER_SEED,
        stateful_step_count=1 + scale * max(LOOPS_PER_RUN) * ACTIONS_PER_LOOP,
        phases=[hypothesis.Phase.generate, *([hypothesis.Phase.shrink] if shrink else [])],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )

    def enough():
        progress()
        return len(tally.loops) >= loops

    for index in itertools.takewhile(lambda _: not enough(), itertools.count()):
        machine = hypothesis.seed(f"{seed}/{index}")(lambda: Loops(arena, tally, on_failure, enough, scale))
        run_state_machine_as_test(machine, settings=settings)
