"""Finds the GPUs that a task sees, and gives each to one task. Run as a module, it prints those of its process."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Collection, Mapping

from planner.errors import ConfigError
from planner.program.accelerators import local_gpus
from planner.protocol import machine
from planner.protocol.process import START_S
from planner.spec.files import Record
from planner.worker.devices import open_device


class TaskResources(Record):
    """What a task can compute with. The other tasks of its node may see the same."""

    machine_id: str
    cards: dict[str, str]
    """The device name of each GPU, by a name that is the same in every task that sees it."""
    cores: int
    affinity: tuple[int, ...]


def own_resources() -> TaskResources:
    """What this task has."""
    affinity = tuple(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else ()
    cards = _ask_for_cards() if local_gpus() else {}
    return TaskResources(machine_id=machine.machine_id(), cards=cards, cores=machine.usable_cores(), affinity=affinity)


def share_out(tasks: Mapping[int, TaskResources], taken: Collection[str] = ()) -> dict[int, list[str]]:
    """The devices of each rank. A card goes to the task with the fewest so far, unless it is `taken`.

    The tasks of a node without cards use its CPU.
    """
    with_cards = {task.machine_id for task in tasks.values() if task.cards}
    devices = {rank: [] if task.machine_id in with_cards else ["cpu"] for rank, task in tasks.items()}
    seen_by: dict[str, list[int]] = {}
    for rank in sorted(tasks):
        for card in tasks[rank].cards:
            seen_by.setdefault(card, []).append(rank)
    for card in sorted((card for card in seen_by if card not in taken), key=lambda card: len(seen_by[card])):
        rank = min(seen_by[card], key=lambda rank: len(devices[rank]))
        devices[rank].append(tasks[rank].cards[card])
    return devices


def cpu_threads(task: TaskResources, tasks: Collection[TaskResources]) -> int:
    """A task's share of the cores that it has in common with others."""
    sharing = sum((other.machine_id, other.affinity) == (task.machine_id, task.affinity) for other in tasks)
    return max(1, task.cores // sharing)


def _ask_for_cards() -> dict[str, str]:
    """Another process is asked, since one that has started CUDA cannot use it in a fork, as the script may want to."""
    problem, environment = "The GPUs cannot be listed", {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(
            [sys.executable, "-m", __name__], stdout=subprocess.PIPE, env=environment, timeout=START_S
        )
    except subprocess.TimeoutExpired:
        raise ConfigError(f"{problem} within {START_S:.0f} s. Check that `nvidia-smi` answers.") from None
    if done.returncode:
        raise ConfigError(f"{problem}, for the cause shown above. Check them with `planner doctor`.")
    return json.loads(done.stdout.splitlines()[-1])


def _cards() -> dict[str, str]:
    cards, in_pool = {}, Counter[str]()
    for name in local_gpus():
        in_pool[pool := open_device(name).memory_pool()] += 1  # Integrated GPUs all have the host's pool.
        cards[f"{pool}/{in_pool[pool]}"] = name
    return cards


if __name__ == "__main__":
    sys.stdout.write(f"\n{json.dumps(_cards())}\n")
