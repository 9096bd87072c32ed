"""One workload on one bed: the contestants take their steps in turn."""

import json
import math
import operator
import select
import statistics
import subprocess
import sys
from typing import NamedTuple

from benchmarks.speed import cuts, leaders
from benchmarks.speed.beds import hosts_of
from benchmarks.speed.contestants import TOGETHER
from benchmarks.speed.workloads import LOOPS, build
from tests.support.testbed import Testbed

PIPELINES = ("1F1B", "Zero-bubble V", "Interleaved", "DualPipeV")
RIVALS = ("One device", "DDP", "FSDP2", "Spread", *PIPELINES)
PATIENCE_S = 600
HOPELESS = 1.3
"""A rival that is so many times as slow as the best rival is tuned no further."""
BEHIND = 1.15
"""A rival whose quickest step is so many times as long as the best rival's takes no turns."""
CUTS = 3
"""How many cuts of each schedule are timed."""
FIRST_STEPS = 7
"""planner corrects its plan in these."""


class Result(NamedTuple):
    loop: str
    seconds: dict[str, float]
    """Of the rivals that ran, of `planner`, and the `Limit`."""
    facts: dict
    """planner's plan and timeline."""
    dropped: set[str]
    """The rivals that took no turns. Their seconds are of another time, when the machine may have had another speed."""
    lead: float
    """Over the best rival that took turns: the median of the rounds' ratios, which the machine's drift moves least."""


class Race:
    def __init__(self, bed, workload, compiles):
        cluster, pipes = bed.start_workers(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = {"GLOO_SOCKET_IFNAME": "eth0", "PLANNER_CACHE_DIR": str(bed.folder), "PYTHONWARNINGS": "ignore"}
        environment |= {"TORCH_CPP_LOG_LEVEL": "ERROR", "MALLOC_ARENA_MAX": "1"}  # As for planner's workers.
        command = [sys.executable, "-m", "benchmarks.speed.contestants", workload]
        rest = [len(bed.hosts), bed.ip("a"), cluster, *["compile"] * compiles]
        self.bed, self.warm, self.best_s = bed, set(), {}
        with bed.unthrottled():
            self.ranks = [
                bed.popen(name, [*command, rank, *rest], env=environment, **pipes)
                for rank, name in enumerate(bed.hosts)
            ]
            self._answers(self.ranks)

    @staticmethod
    def _answers(ranks):
        lines = [select.select([rank.stdout], [], [], PATIENCE_S)[0] and rank.stdout.readline() for rank in ranks]
        if not all(lines):
            sys.exit("A contestant failed or hung.")
        return list(map(json.loads, lines))

    def _ask(self, ranks, contestant):
        for rank in ranks:
            print(json.dumps(contestant), file=rank.stdin, flush=True)
        return self._answers(ranks)

    def step(self, contestant, *, everywhere=False):
        """A rival's first step is not timed, and runs at full speed."""
        ranks = self.ranks if everywhere or contestant[0] in TOGETHER else self.ranks[:1]
        if contestant[0] != "planner" and (contestant, len(ranks)) not in self.warm:
            self.warm.add((contestant, len(ranks)))
            with self.bed.unthrottled():
                self._ask(ranks, contestant)
        return self._ask(ranks, contestant)

    def seconds(self, contestant):
        step_s = max(answer["step_s"] for answer in self.step(contestant))
        self.best_s[contestant] = min(step_s, self.best_s.get(contestant, math.inf))
        return step_s

    def speeds(self, alone):
        return [1 / answer["step_s"] for answer in self.step(alone, everywhere=True)]

    def forget(self, contestant):
        self._ask(self.ranks, ("forget", *contestant))

    def quickest(self, candidates, hope_s=math.inf):
        """Time each twice, or once if it takes longer than `hope_s`, and free all but the quickest."""
        for each in candidates:
            if each not in self.best_s and self.seconds(each) < hope_s:
                self.seconds(each)
                hope_s = min(hope_s, 1.1 * self.best_s[each])
        best = min(candidates, key=self.best_s.get)
        for each in set(candidates) - {best}:
            self.forget(each)
        return best


def tuned(race, schedule, likeliest, rows, hope_s):
    """The likeliest cuts, and for the best of them half and twice as many micro-batches."""
    first = [("pipeline", schedule, bounds, 16) for bounds in likeliest(schedule, 16)[:CUTS]]
    if race.best_s[race.quickest(first[:1], hope_s)] > hope_s:
        return first[0]
    best = race.quickest(first, 1.1 * race.best_s[first[0]])
    counts = [count for count in (8, 32) if count <= rows]
    return race.quickest([best, *((*best[:-1], count) for count in counts)], 1.1 * race.best_s[best])


def enter_rivals(race, workload, hosts, alone, speeds, names):
    """Each of these rivals at its best. A model that is trained by single rows is taken to fit on no device."""
    [units] = race.step(("unit_by_unit",))
    slowness, bytes_per_s = [speeds[0] / speed for speed in speeds], (hosts[0].bits_per_s or math.inf) / 8

    def likeliest(schedule, microbatches):
        return cuts.likeliest(schedule, microbatches, units["seconds"], units["nbytes"], slowness, bytes_per_s)

    rivals = {"One device": alone, "DDP": ("ddp",)} if LOOPS[workload] == ["batch"] else {}
    rivals |= {"FSDP2": ("fsdp",), "Spread": ("pipeline", "Spread", likeliest("1F1B", 16)[0], 1)}
    rivals = {name: rival for name, rival in rivals.items() if name in names}
    for rival in rivals.values():
        race.seconds(rival)
    # The V schedules split the backward, which raises where a stage uses one weight twice.
    for schedule in ("1F1B", "Interleaved") if workload == "albert" else PIPELINES:
        if schedule in names:
            best_s = math.inf if schedule == "1F1B" else min(map(race.best_s.get, rivals.values()), default=math.inf)
            rivals[schedule] = tuned(race, schedule, likeliest, len(build(workload)[1]), HOPELESS * best_s)
    return rivals


def record(folder, facts):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("plan", "timeline"):
        (folder / f"{name}.json").write_text(json.dumps(facts[name]))


def run(workload, bed_name, rounds, *, loops=None, compiles=False, near_best=False):
    """A `Result` for each of the workload's loops. With `near_best`, only the row's known leaders are its rivals."""
    hosts, row = hosts_of(bed_name), f"{workload} on {bed_name}" + ", compiled" * compiles
    with Testbed(hosts) as bed:
        race = Race(bed, workload, compiles)
        if stored := near_best and leaders.load(row):
            alone, rivals = stored
            speeds, ahead = race.speeds(alone), rivals
        else:
            counts = 4, 16 if LOOPS[workload] != ["batch"] else 1
            speeds = race.speeds(alone := min((("alone", count) for count in counts), key=race.seconds))
            names = leaders.KNOWN.get(row, RIVALS) if near_best else RIVALS
            rivals = enter_rivals(race, workload, hosts, alone, speeds, names)
            best_s = min(map(race.best_s.get, rivals.values()))
            ahead = {name: rival for name, rival in rivals.items() if race.best_s[rival] < BEHIND * best_s}
            ahead = rivals if names is not RIVALS else ahead
            leaders.save(row, alone, ahead)
        for loop in (each for each in LOOPS[workload] if not loops or each in loops):
            for _ in range(FIRST_STEPS):
                race.step(("planner", loop))
            turns = {name: [] for name in (*rivals, "planner")} | {"Limit": [1 / sum(speeds)]}
            for turn in range(rounds):
                for name, rival in ahead.items():
                    turns[name].append(race.seconds(rival))
                [facts] = race.step(("planner", loop))
                turns["planner"].append(facts["step_s"])
                if turn % 2 and loop == "batch":
                    turns["Limit"].append(1 / sum(race.speeds(alone)))
            race.forget(("planner", loop))
            plan = {key: facts["plan"][key] for key in ("microbatch_size", "stages")}
            print(f"{workload}, {loop} on {bed_name}: {rivals}\n{plan}\n{turns}", file=sys.stderr)
            seconds = {name: statistics.median(each or [race.best_s[rivals[name]]]) for name, each in turns.items()}
            lead = min(statistics.median(map(operator.truediv, turns[name], turns["planner"])) for name in ahead)
            yield Result(loop, seconds, facts, rivals.keys() - ahead, lead)
