"""The errors in which the driver names what failed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from planner.program.error_classes import also
from planner.protocol.errors import KERNEL_ASSERT, KernelAssert, LostError, RemoteError, UnfinishedStep
from planner.protocol.link_messages import Raised
from planner.spec.cluster import DeviceSpec

_MET_AN_ASSERT = f"met a {KERNEL_ASSERT}: a label, an index or a probability is out of range. Its log names the kernel."


def is_fault(error: BaseException) -> bool:
    """Whether an error is the cluster's, so that a recovery may help, and not the model's."""
    if isinstance(error, RemoteError):
        lost_a_step = error.error_type == UnfinishedStep.__name__
        return error.out_of_memory or lost_a_step or (error.broken and not isinstance(error, KernelAssert))
    return isinstance(error, LostError)


def died_of_an_assert(name: str) -> KernelAssert:
    """The error for a worker whose process could not even report one."""
    return also(KernelAssert(f"The worker {name} {_MET_AN_ASSERT}", device=name), "RuntimeError")


def lost_worker(device: DeviceSpec, reason: str) -> LostError:
    """The error for a worker that is gone."""
    name = device.name
    if device.local:
        where, remedy = (
            "on this machine",
            "If the system ended it for lack of memory, lower its `memory` in the cluster.",
        )
    else:
        where = f"at {device.address}" if device.address else "that had called in"
        remedy = "Check that machine, its network and the log of its `planner worker`."
    end = "" if reason.endswith("\n") else ". "
    return LostError(f"Lost the worker {name} {where}: {reason}{end}{remedy}", device=name)


def lost_link(one: str, other: str, reason: str) -> LostError:
    """The error for a link that is down between two living workers."""
    return LostError(
        f"Lost the link between {one} and {other}: {reason}. Both still answer the driver. "
        "Check the network between them with `planner doctor`.",
        link=(one, other),
    )


def raised(name: str, report: Raised) -> RemoteError:
    """The error for an exception on a worker."""
    causes = re.findall(rf"^(?:\w+\.)*{re.escape(report.error_type)}(: .*)$", report.traceback, re.MULTILINE)
    cls, what = RemoteError, f"raised {report.error_type}{causes[-1] if causes else '.'}"
    if report.broken and KERNEL_ASSERT in report.traceback:
        cls, what = KernelAssert, _MET_AN_ASSERT
    elif report.out_of_memory:
        what = "ran out of memory. Lower its `memory` in the cluster, so that the plan leaves it more room."
    error = cls(
        f"The worker {name} {what}\n\n{report.traceback.rstrip()}",
        device=name,
        error_type=report.error_type,
        out_of_memory=report.out_of_memory,
        broken=report.broken,
    )
    return also(error, "OutOfMemoryError" if report.out_of_memory else report.base_class)


def standstill(statuses: Mapping[str, Mapping[str, Any]], awaited: str, seconds: float) -> LostError:
    """The error for a job in which nothing moves. It follows who waits for whom, to the first that waits for nobody."""
    name, chain = awaited, []
    while name not in chain and statuses[name].get("waiting"):
        chain.append(name)
        name = statuses[name]["waiting"][0]
    story = ["{} waits for {} to send {}".format(waiter, *statuses[waiter]["waiting"]) for waiter in chain]
    if name not in chain:
        running = statuses[name].get("running")
        story.append(f"{name} is stuck in {running!r}" if running else f"{name} is idle")
    return LostError(
        f"No worker has made progress for {seconds:.3g} s: {'; '.join(story)}. "
        f"Check the log of {name}; if it is only slow, allow a longer timeout.",
        device=name,
    )
