"""Chooses the form of the model, and what each device offloads. Each choice is a problem of its own for the search."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from planner.cost.devices import resolve_devices
from planner.cost.layout import Layout, Setting
from planner.cost.memory import layout_excess, offloaded_bytes
from planner.solve.infeasible import NoPlan
from planner.spec.cluster import Cluster
from planner.spec.options import Options
from planner.spec.plan import Plan
from planner.spec.profile import Offloaded, Profile

Search = Callable[[Profile, float], Plan | NoPlan]
"""Solves for one choice, within so many seconds."""

_WORTH_IT = 0.03
"""What a rewritten form, or offloading, must gain over a plainer plan."""
_SHARES = 16
"""A device offloads a whole number of so many parts."""
_SHARE_OF_HOST = 0.25
"""The share of a host's free memory for activations. Pinned buffers are rounded up to twice their size at most."""


class _OffloadShare(NamedTuple):
    """What one device is to offload."""

    share: float
    activations: bool


def best_plan(profile: Profile, cluster: Cluster, options: Options, search: Search) -> Plan | NoPlan:
    """The best plan among the forms that the options allow. If there is none, the last and thriftiest attempt."""
    deadline, forms = time.monotonic() + options.time_limit, _allowed(profile, options)
    able = {d.name for d in profile.devices if d.backing and options.offload is not False} - {*options.exclude}
    able &= {device.name for device in cluster.devices}
    resident = [] if options.offload and able else forms
    left = len(resident) + 2 * bool(able)

    def attempt(choice: Profile) -> Plan | NoPlan:
        nonlocal left
        left -= 1
        return search(choice, max((deadline - time.monotonic()) / max(left + 1, 1), options.time_limit / 8))

    if len(resident) == left == 1:
        return search(forms[0], options.time_limit)
    tried = [attempt(form) for form in resident]
    best = _best(tried)
    for form in () if not able else [best.profile] if best else forms:
        tried.append(most := attempt(_offloading(form, cluster, dict.fromkeys(able, _OffloadShare(1.0, True)))))
        if isinstance(most, Plan):
            if not options.offload and (shares := _least_offloading(most, able)):
                tried[-1:] = [attempt(_offloading(form, cluster, shares, most)), most]
            break
    return _best(tried) or next(each for each in reversed(tried) if isinstance(each, NoPlan))


def _allowed(profile: Profile, options: Options) -> list[Profile]:
    """The plainest first. True asks for a form only where the model has one, and a pin's index is of one form."""
    forms = profile.model_copy(update={"offloaded": {}}).in_each_form()
    if any(key.removeprefix("-").isdecimal() for key in options.pin):
        return forms[:1]
    for name in ("chunk_loss", "split"):
        if (wanted := getattr(options, name)) is not None:
            forms = [each for each in forms if bool(getattr(each.form, name)) == wanted] or forms
    return sorted(forms, key=lambda each: (len(each.form.split), each.form.chunk_loss))


def _best(tried: list[Plan | NoPlan]) -> Plan | None:
    best = None
    for plan in tried:
        if isinstance(plan, Plan) and (best is None or plan.predicted.step_s < best.predicted.step_s * (1 - _WORTH_IT)):
            best = plan
    return best


def _offloading(
    profile: Profile, cluster: Cluster, wanted: Mapping[str, _OffloadShare], like: Plan | None = None
) -> Profile:
    """The profile with this offloaded. How much that is follows from a plan `like` the one to come."""
    machines, ratio = resolve_devices(profile, cluster), profile.optimizer_state_ratio
    whole = sum(layer.frozen_bytes + (layer.parameter_bytes - layer.frozen_bytes) * ratio for layer in profile.layers)
    amounts, on_host = offloaded_bytes(like) if like else {}, Counter(machine.host for machine in machines.values())
    # The search does not count the host's memory, so that must hold a call's layer inputs for each device.
    inputs_bytes = sum(layer.output_bytes_per_sample for layer in profile.layers[:-1]) * profile.batch_size
    inputs_bytes *= min(profile.calls, len(machines))
    offloaded = {}
    for device in profile.devices:
        if device.name in wanted and (backing := device.backing):
            machine, (share, activations) = machines[device.name], wanted[device.name]
            nbytes, host_bytes = share * amounts.get(device.name, whole), backing.host_bytes / on_host[machine.host]
            activations = activations and not backing.one_pool and profile.mode != "inference"
            activations = activations and inputs_bytes <= _SHARE_OF_HOST * host_bytes
            spare_bytes = host_bytes - backing.one_pool * machine.memory_bytes - activations * inputs_bytes
            share *= min(backing.disk_bytes / on_host[machine.host] / max(nbytes, 1), 1)
            if share or activations:
                offloaded[device.name] = Offloaded(
                    share=share,
                    state_ratio=ratio,
                    host_bytes_per_s=backing.host_bytes_per_s,
                    disk_bytes_per_s=backing.disk_bytes_per_s if nbytes > spare_bytes else None,
                    activation_bytes=activations * int(_SHARE_OF_HOST * host_bytes),
                )
    return profile.model_copy(update={"offloaded": offloaded})


def _least_offloading(plan: Plan, able: set[str]) -> dict[str, _OffloadShare]:
    """For each device, the least with which the plan's stages fit, and one part more for calls that grow."""
    offloaded = {name: each for name, each in plan.profile.offloaded.items() if name in plan.devices}

    def fits(trial: dict[str, Offloaded]) -> bool:
        setting = Setting(plan.profile.model_copy(update={"offloaded": trial}), plan.cluster, plan.devices)
        return not layout_excess(setting, Layout.of(plan))

    for name in sorted(able & offloaded.keys()):
        most = offloaded.pop(name)
        if not fits(offloaded):
            if fits(offloaded | {name: (without := most.model_copy(update={"activation_bytes": 0}))}):
                most = without
            parts = range(math.floor(most.share * _SHARES))
            trials = ((part, most.model_copy(update={"share": part / _SHARES})) for part in parts)
            least = next((part for part, trial in trials if fits(offloaded | {name: trial})), _SHARES)
            offloaded[name] = most.model_copy(update={"share": min((least + bool(least)) / _SHARES, most.share)})
    return {name: _OffloadShare(each.share, bool(each.activation_bytes)) for name, each in offloaded.items()}
