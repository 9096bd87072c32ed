"""One workload on one bed: the contestants take their steps in turn."""

import itertools
import json
import select
import statistics
import subprocess
import sys
from typing import NamedTuple

from benchmarks.speed.beds import hosts_of
from benchmarks.speed.workloads import build
from tests.support.testbed import Testbed

NAMES = ("One device", "DDP", "Even split", "Tuned split", "planner", "Limit")
PATIENCE_S = 600
HOPELESS = 1.5
"""A rival that is so many times as slow as the best rival takes no more turns."""


class Result(NamedTuple):
    seconds: dict[str, float]
    facts: dict
    """planner's plan and timeline."""


class Race:
    def __init__(self, bed, workload):
        cluster, pipes = bed.start_workers(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = {"GLOO_SOCKET_IFNAME": "eth0", "PLANNER_CACHE_DIR": str(bed.folder), "PYTHONWARNINGS": "ignore"}
        environment |= {"TORCH_CPP_LOG_LEVEL": "ERROR", "MALLOC_ARENA_MAX": "1"}  # As for planner's workers.
        command = [sys.executable, "-m", "benchmarks.speed.contestants", workload]
        self.bed, self.warm = bed, set()
        with bed.unthrottled():
            self.ranks = [
                bed.popen(name, [*command, rank, len(bed.hosts), bed.ip("a"), cluster], env=environment, **pipes)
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
        """A contestant's first step is not timed. It runs at full speed, except planner's, which profiles."""
        ranks = self.ranks if everywhere or contestant[0] in ("ddp", "pipelining") else self.ranks[:1]
        if (contestant, len(ranks)) not in self.warm:
            self.warm.add((contestant, len(ranks)))
            if contestant[0] == "planner":
                self._ask(ranks, contestant)
            else:
                with self.bed.unthrottled():
                    self._ask(ranks, contestant)
        return self._ask(ranks, contestant)

    def seconds(self, contestant):
        return max(answer["step_s"] for answer in self.step(contestant))

    def speeds(self, alone):
        return [1 / answer["step_s"] for answer in self.step(alone, everywhere=True)]


def split(units, speeds):
    shares = list(itertools.accumulate(speeds))
    bounds = [0]
    for index, share in enumerate(shares):
        bounds.append(min(max(round(units * share / shares[-1]), bounds[-1] + 1), units - (len(speeds) - 1 - index)))
    return tuple(bounds)


def tune(race, units, speeds):
    """From the split by speed: the best number of micro-batches, then each cut one unit either way while that helps."""
    times = {}

    def best(candidates):
        times.update({each: min(race.seconds(each), race.seconds(each)) for each in candidates if each not in times})
        return min(times, key=times.get)

    found, before = best([("pipelining", split(units, speeds), count) for count in (4, 8, 16, 32)]), None
    while found != before:
        _, bounds, count = before = found
        moved = [(*bounds[:i], bounds[i] + by, *bounds[i + 1 :]) for i in range(1, len(speeds)) for by in (-1, 1)]
        found = best([("pipelining", each, count) for each in moved if sorted(set(each)) == list(each)])
    return found


def record(folder, facts):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("plan", "timeline"):
        (folder / f"{name}.json").write_text(json.dumps(facts[name]))


def run(workload, bed_name, rounds):
    hosts = hosts_of(bed_name)
    with Testbed(hosts) as bed:
        race, units = Race(bed, workload), len(build(workload)[0])
        alone = min((("alone", count) for count in (1, 4)), key=race.seconds)
        speeds = race.speeds(alone)
        even, tuned = ("pipelining", split(units, [1] * len(hosts)), 16), tune(race, units, speeds)
        rivals = dict(zip(NAMES, (alone, ("ddp",), even, tuned), strict=False))
        race.step(("planner",))
        turns = {name: [] for name in NAMES} | {"Limit": [1 / sum(speeds)]}
        for turn in range(rounds):
            for name, rival in rivals.items():
                turns[name].append(race.seconds(rival))
            [facts] = race.step(("planner",))
            turns["planner"].append(facts["step_s"])
            if turn % 2:
                turns["Limit"].append(1 / sum(race.speeds(alone)))
            best_s = min(min(turns[name]) for name in rivals)
            rivals = {name: rival for name, rival in rivals.items() if min(turns[name]) < HOPELESS * best_s}
    print(f"{workload} on {bed_name}: {alone}, {tuned}, planned {facts['plan']['stages']}\n{turns}", file=sys.stderr)
    return Result({name: statistics.median(seconds) for name, seconds in turns.items()}, facts)
