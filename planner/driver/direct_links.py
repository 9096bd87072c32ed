"""The driver's side of giving pairs of workers a direct way for their tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from planner.protocol.link_messages import HostMeetings, JoinMeetings, Message, UseDirect, WorkerInfo

Pair = tuple[str, str]
"""The worker that called, and the one that was called."""
Gather = Callable[[Mapping[str, Message]], dict[str, Any]]


def backend_for(one: WorkerInfo, other: WorkerInfo) -> str | None:
    """The best backend of `torch.distributed` that two workers can use together."""
    common = set(one.backends) & set(other.backends)
    # NCCL refuses two processes on one GPU.
    if one.device_type == other.device_type == "cuda" and one.memory_pool != other.memory_pool and "nccl" in common:
        return "nccl"
    return "gloo" if "gloo" in common else None


def introduce(
    pairs: list[Pair], workers: Mapping[str, WorkerInfo], endpoints: Mapping[str, tuple[str, int]], gather: Gather
) -> tuple[dict[Pair, str], dict[Pair, str]]:
    """Have each pair form a group. Returns the backend of each that did, and for each of the others the reason."""
    backends = {pair: backend for pair in pairs if (backend := backend_for(*(workers[name] for name in pair)))}
    failures = {pair: "one of them has a torch without it" for pair in pairs if pair not in backends}

    def ask(request: Callable[[dict[str, Any]], Message], bodies: Mapping[Pair, Any]) -> dict[Pair, Any]:
        """Ask the first of each pair about the second."""
        by_worker: dict[str, dict[str, Any]] = {}
        for (name, peer), body in bodies.items():
            by_worker.setdefault(name, {})[peer] = body
        answers = gather({name: request(body) for name, body in by_worker.items()})
        for name, peer in bodies:
            if isinstance(reason := answers[name][peer], str):
                pair = (name, peer) if (name, peer) in pairs else (peer, name)
                failures.setdefault(pair, reason)
                backends.pop(pair, None)
        return {(name, peer): answers[name][peer] for name, peer in bodies}

    meetings = ask(HostMeetings, {pair: endpoints[pair[1]] for pair in backends})
    ask(JoinMeetings, {way: (backends[pair], meetings[pair]) for pair in backends for way in (pair, pair[::-1])})
    peers = {name: [b if a == name else a for a, b in backends if name in (a, b)] for pair in pairs for name in pair}
    gather({name: UseDirect(own) for name, own in peers.items()})
    return backends, failures
