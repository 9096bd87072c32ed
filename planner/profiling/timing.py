"""Has each kind of device measure each distinct layer at each size, unless that is cached."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from planner.driver.command_queue import CommandQueue
from planner.driver.failures import died_of_an_assert
from planner.driver.remedies import with_remedy
from planner.errors import warn
from planner.profiling.cache import LayerCache
from planner.profiling.devices import DeviceKind, rounds
from planner.protocol.errors import KERNEL_ASSERT, LACKS_MEMORY, STEP_FAILS, KernelAssert, LostError, RemoteError
from planner.protocol.job_messages import AddLayer, TimeLayers, TrialLayer
from planner.spec.profile import Layer

Progress = Callable[[str, int, int], None]
Figures = dict[str, Any]

_SHARE_OF_MEMORY, _SHARE_OF_ROOM = 0.25, 0.5
_MOST_BYTES = 2**31
"""The most bytes of layers that a worker times together."""
_TIMING_S, _THROTTLED_TIMING_S = 4.0, 6.0
"""The time in which all layers are timed. Large ones need few runs, since each is long, and a job's first steps correct
what error is left."""
_LEAST_TIMING_S = 1.5
"""The least time for layers that are timed together."""
_MOST_REASONS = 3


class LayerAtSize(NamedTuple):
    """One layer at one size."""

    make_request: Callable[[], TrialLayer]
    size: int
    optimizer: dict[str, Any] | None
    estimated_bytes: int
    layer: int
    weight_bytes: int
    """The part of `estimated_bytes` that all sizes of its layer share."""


def measure_items(
    items: dict[str, LayerAtSize],
    queue: CommandQueue,
    kinds: Sequence[DeviceKind],
    *,
    refresh: bool,
    progress: Progress | None,
) -> dict[str, dict[str, Figures]]:
    """Measure what is not cached. Returns, for the name of each kind, the figures of each key."""
    session = queue.session
    caches = {k.devices[0]: LayerCache(k.hardware + k.libraries, k.speed, refresh=refresh) for k in kinds}
    found = {device: {key: got for key in items if (got := cache.get(key))} for device, cache in caches.items()}
    limits = [session.workers[device].free_memory_bytes * _SHARE_OF_MEMORY for device in caches]
    limits += [session.workers[device].room_bytes * _SHARE_OF_ROOM for device in caches]
    done, crashes = 0, Counter[tuple[str, str]]()
    loads = list(_loads(items, min(_MOST_BYTES, *limits)))
    throttled = any(session.workers[device].cpu_share < 1 for device in caches)
    for keys in loads:
        timing = TimeLayers(max((_THROTTLED_TIMING_S if throttled else _TIMING_S) / len(loads), _LEAST_TIMING_S))
        for group in rounds(session, [device for device in caches if not found[device].keys() >= set(keys)]):
            while not _add_layers(keys, items, {device: found[device] for device in group}, queue, crashes):
                pass
            for device, timed in queue.ask_one(dict.fromkeys(group, timing)).items():
                found[device] |= timed
                for key, figures in timed.items():
                    if "unfit" not in figures:
                        caches[device].put(key, figures)
        done += len(keys)
        if progress:
            progress("Layers", done, len(items))
    return {kind.name: _with_failed_steps(found[kind.devices[0]], items) for kind in kinds}


def _add_layers(
    keys: Sequence[str],
    items: dict[str, LayerAtSize],
    found: dict[str, dict[str, Figures]],
    queue: CommandQueue,
    crashes: Counter[tuple[str, str]],
) -> bool:
    """Set layers up on the devices of `found`, and note there which are unfit. False if all must be set up again,
    since a kernel has ended a GPU's process. One that dies without a word has a second try."""
    session = queue.session
    for key in keys:
        if not (devices := [device for device in found if key not in found[device]]):
            continue
        item = items[key]
        request = AddLayer(item.make_request(), key, item.size, item.optimizer, item.estimated_bytes)
        try:
            reasons = queue.ask_one(dict.fromkeys(devices, request))
        except (RemoteError, LostError) as error:
            broken = isinstance(error, RemoteError) and error.broken and not isinstance(error, KernelAssert)
            died = isinstance(error, LostError) and error.restarts and KERNEL_ASSERT not in str(error)
            if not (broken or died) or (device := error.device) is None or device not in devices:
                raise
            session.reopen()
            if session.workers[device].after_assert:  # The data is to blame.
                raise died_of_an_assert(device) from None
            crashes[device, key] += 1
            if broken or crashes[device, key] > 1:
                reason = f"it ends the worker's process. {str(error).splitlines()[0]}"
                found[device] |= {each: {"unfit": reason} for each in items if items[each].layer == item.layer}
            return False
        for device in filter(reasons.get, devices):
            found[device][key] = {"unfit": with_remedy(reasons[device], session.cluster, device)}
    return True


def _with_failed_steps(found: dict[str, Figures], items: dict[str, LayerAtSize]) -> dict[str, Figures]:
    """An optimizer is tried at one size. Where it fails, its layer is unfit at all."""
    failed = {items[key].layer: own for key, own in found.items() if own.get("unfit", "").startswith(STEP_FAILS)}
    return {key: failed.get(items[key].layer, own) for key, own in found.items()}


def warn_of_unfit(kind: DeviceKind, layers: Sequence[Layer], figures: Mapping[tuple[str, int], list[Figures]]) -> None:
    """Tell each reason for which a kind cannot run a layer. Memory is one only at the smallest size."""
    rows = {size: row for (name, size), row in sorted(figures.items()) if name == kind.name}
    first: dict[int, tuple[str, int]] = {}
    for size, row in rows.items():
        for index, own in enumerate(row):
            if "unfit" in own and (size == min(rows) or own["unfit"] != LACKS_MEMORY):
                first.setdefault(index, (own["unfit"], size))
    alike: dict[tuple[str, int], list[str]] = {}
    for index, cause in sorted(first.items()):
        alike.setdefault(cause, []).append(layers[index].name)
    for (reason, size), (name, *others) in list(alike.items())[:_MOST_REASONS]:
        which = name + f" and {len(others)} more" * bool(others) + f" on {size} rows" * (size > min(rows))
        warn(f"{', '.join(kind.devices)} cannot run layer {which}, so the plan avoids that: {reason}")


def _bytes_together(items: Sequence[LayerAtSize]) -> int:
    shared = {item.layer: item.weight_bytes for item in items}
    return sum(shared.values()) + sum(item.estimated_bytes - item.weight_bytes for item in items)


def _loads(items: dict[str, LayerAtSize], room_bytes: float) -> Iterator[list[str]]:
    """Runs of items that can be timed together. One that is too large is alone."""
    keys: list[str] = []
    for key in items:
        if keys and _bytes_together([items[each] for each in (*keys, key)]) > room_bytes:
            yield keys
            keys = []
        keys.append(key)
    if keys:
        yield keys
