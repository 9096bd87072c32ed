"""Optimizer state that reads as if it were on the driver while the workers hold it.

`optimizer.state` stays the script's own table, with the same entries and the same tensor objects. Before a step on the
workers those tensors become handles. The first use of one fetches its parameter's state, which then serves until the
next step. So whatever the script has taken from the table follows later steps, and costs nothing until it is read.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from planner.capture.dict_watch import DictWatch
from planner.driver.interface import JobDriver
from planner.driver.interrupts import uninterrupted
from planner.errors import ConfigError
from planner.frontend.tensors.aliases import held
from planner.frontend.tensors.handles import (
    RESHAPING,
    TARGET,
    Valueless,
    fill,
    give_target,
    make_ordinary,
    sealed_placeholder,
)
from planner.frontend.tensors.host_backed import (
    ask_about,
    beside,
    needs_no_values,
    on_host,
    own_class,
    real_device,
    show,
    shown_device,
)
from planner.frontend.tensors.weights import Weights
from planner.program.files import checksum
from planner.program.nested import map_tensors
from planner.program.torch_internals import leaves

State = dict[str, Any]


class StateHandle(Valueless):
    """A tensor of an optimizer's state whose value is on the workers. Its target is the `RemoteStates`, the
    parameter's key, and its place in that one's state."""

    def true_memory(self) -> torch.Tensor:
        """Become an ordinary tensor, with the workers' value."""
        return _value(self, for_good=True)

    def _ordinary(self) -> torch.Tensor:
        return _value(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if needs_no_values(func):
            return ask_about(func, args, kwargs or {})
        rebinds = getattr(func, "__name__", "") in (*RESHAPING, "__set__")
        handles: dict[int, torch.Tensor] = {}

        def value(tensor: torch.Tensor) -> torch.Tensor:
            if target := isinstance(tensor, StateHandle) and vars(tensor).get(TARGET):
                locks.enter_context(target[0].lock)
                handles[id(alias := _value(tensor, for_good=rebinds))] = tensor
                return tensor if rebinds else alias
            return tensor

        with ExitStack() as locks:
            args, kwargs = map_tensors(value, (args, kwargs or {}))
            result = func(*args, **kwargs)
        return handles.get(id(result), result) if not rebinds else result


def _value(handle: torch.Tensor, *, for_good: bool = False) -> torch.Tensor:
    """A tensor on the memory of a handle's value. Unless it is `for_good`, the handle stays one: turning it back and
    forth would pull the memory from under another thread's operator."""
    if (target := vars(handle).get(TARGET)) is None:
        return handle
    states, key, place = target
    with states.lock:
        states.fetch([key], for_good=for_good)
        memory = states.memory_of(handle, key, place) if isinstance(handle, StateHandle) else handle
        return beside(memory, memory)


def _tensors(state: State) -> dict[tuple[str, int], torch.Tensor]:
    """A state's tensors, by their name and their place under that name."""
    found = ((name, [value] if torch.is_tensor(value) else leaves(value)) for name, value in state.items())
    return {(name, i): each for name, own in found for i, each in enumerate(own) if torch.is_tensor(each)}


def _signature(state: State) -> Any:
    """A value that changes with any write to a state. It fetches nothing."""
    return map_tensors(lambda t: vars(t)[TARGET] if type(t) is StateHandle else (t.shape, checksum(on_host(t))), state)


def put_state(table: dict[Any, Any], parameter: torch.Tensor, state: State) -> None:
    """Enter a parameter's state in an optimizer's table, on its device."""
    table.pop(parameter, None)
    for name, value in state.items():
        table.setdefault(parameter, {})[name] = (
            value if name == "step" else map_tensors(lambda t: beside(parameter, t), value)
        )


def place_steps(optimizer: Optimizer) -> None:
    """Put the counts of steps beside the parameters where torch wants them there. They are made on the CPU."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") or group.get("capturable") else ():
            step = optimizer.state.get(parameter, {}).get("step")
            if torch.is_tensor(step) and step.device != parameter.device:
                if isinstance(step, StateHandle):
                    fill(step, sealed_placeholder(step, parameter.device))
                else:
                    optimizer.state[parameter]["step"] = step.to(parameter.device)


@dataclass
class _Mirror:
    """What the driver has of the state that the workers hold for one parameter."""

    signature: Any = None
    """The signature of the entry that stands for that state in the optimizer's table, before any write to it."""
    handles: weakref.WeakValueDictionary[Any, torch.Tensor] = field(default_factory=weakref.WeakValueDictionary)
    memory: dict[Any, torch.Tensor] = field(default_factory=dict)
    """The values that were fetched. One that the script holds through a view is filled again after each step."""
    checksums: dict[Any, int] = field(default_factory=dict)
    """Of the workers' values, for those in `memory`."""
    fetched: Any = None
    """The signature of the state that was last fetched."""

    def make_ordinary(self) -> None:
        """Give the handles the memory of their values."""
        if self.memory:
            with uninterrupted():
                for place, memory in self.memory.items():
                    if (handle := self.handles.pop(place, None)) is not None:
                        make_ordinary(handle, memory)
                self.signature, self.memory = self.fetched, {}


class SentState:
    """Tells that an optimizer's table still is as a step has left it: all handles, of which none was read."""

    def __init__(self, optimizer: Optimizer, keys: Collection[str], touches: int) -> None:
        self._table, self._keys, self._touches = optimizer.state, keys, touches
        self._watch = DictWatch([optimizer.state, *optimizer.state.values()])
        self._watch.clear(self._watch.suspects())

    def holds(self, optimizer: Optimizer, keys: Collection[str], touches: int) -> bool:
        """Whether that is so, after this many `touches` of the job's mirrors."""
        same = optimizer.state is self._table and (keys, touches) == (self._keys, self._touches)
        return same and not self._watch.suspects()


class RemoteStates:
    """The optimizer state on the workers of one job. They have room for one state of each parameter."""

    def __init__(self, weights: Weights, driver: JobDriver) -> None:
        self._weights, self._driver, self.lock = weights, driver, driver.lock
        self._mirrors: dict[str, _Mirror] = {}
        self._last_sent: dict[str, int] = {}
        """The `id` of the optimizer whose step has left each parameter's state."""
        self.touches = 0
        """Counts the times that a mirror was made, filled, reshaped or dropped."""

    def _entry(self, optimizer: Optimizer, key: str) -> State:
        return optimizer.state.get(self._weights.tensors[key], {})

    def _mirrors_workers(self, key: str, entry: State) -> bool:
        if (mirror := self._mirrors.get(key)) is None or _signature(entry) != mirror.signature:
            return False
        return all(checksum(on_host(memory)) == mirror.checksums[place] for place, memory in mirror.memory.items())

    def only_remote(self, optimizer: Optimizer) -> set[str]:
        """The parameters whose state in this optimizer is on the workers alone."""
        remote = (key for key, mirror in self._mirrors.items() if mirror.handles)
        return {key for key in remote if self._mirrors_workers(key, self._entry(optimizer, key))}

    def fetch(self, keys: Iterable[str], *, for_good: bool = True) -> None:
        """Fetch the values of the handles of these parameters' state that anything still refers to. `for_good`, they
        become ordinary tensors."""
        mirrors = {key: self._mirrors[key] for key in keys if key in self._mirrors}
        lacking = [key for key, mirror in mirrors.items() if set(mirror.handles) - mirror.memory.keys()]
        for key, entry in self._driver.read(lacking, ["state"]).items():
            self._receive(key, entry["state"])
        for mirror in mirrors.values() if for_good else ():
            mirror.make_ordinary()

    def memory_of(self, handle: torch.Tensor, key: str, place: Any) -> torch.Tensor:
        """The value that was fetched for a handle."""
        if (mirror := self._mirrors.get(key)) and mirror.handles.get(place) is handle and place in mirror.memory:
            return mirror.memory[place]
        raise ConfigError("The optimizer on the workers no longer has this tensor. Read `optimizer.state` anew.")

    def _receive(self, key: str, state: State, *, stepped: bool = False) -> None:
        """What the script may have written to memory stays, unless the workers have `stepped` since it was sent."""
        mirror, parameter = self._mirrors[key], self._weights.tensors[key]
        self.touches += 1
        with uninterrupted(), torch.inference_mode(False):
            for place, value in _tensors(state).items():
                if place not in mirror.memory:
                    home = mirror.handles.get(place, value) if place[0] == "step" else parameter
                    mirror.memory[place] = beside(home, value)
                elif stepped:
                    mirror.memory[place].copy_(value)
                mirror.checksums[place] = checksum(value)
            mirror.fetched = _signature(state)

    def release(self, states: Mapping[str, State]) -> None:
        """Take the last values of parameters that leave the workers."""
        for key in self._mirrors.keys() & states:
            self._receive(key, states[key])
            self._mirrors.pop(key).make_ordinary()

    def send(self, optimizer: Optimizer, keys: Collection[str]) -> bool:
        """Have this optimizer's state of these parameters on the workers alone.

        Returns whether any is not as its own last step has left it. One that another's has left may look the same.
        """
        others = any(self._last_sent.get(key) != id(optimizer) for key in keys)
        entries = {key: self._entry(optimizer, key) for key in keys}
        changed = {key: entry for key, entry in entries.items() if not self._mirrors_workers(key, entry)}
        self.fetch(changed)  # Another optimizer's, perhaps.
        map_tensors(lambda tensor: isinstance(tensor, StateHandle) and tensor.true_memory(), changed)
        self._driver.write({key: {"state": map_tensors(torch.detach, entry)} for key, entry in changed.items()})
        with uninterrupted():
            for key in (key for key in keys if key in changed or not self._mirrors[key].handles):
                self._mirror(key, entries[key])
        memory = {(key, place): each for key in keys for place, each in self._mirrors[key].memory.items()}
        for key, place in memory.keys() - held(memory):
            del self._mirrors[key].memory[place]
        self._last_sent.update(dict.fromkeys(keys, id(optimizer)))
        return others or bool(changed)

    def as_sent(self, optimizer: Optimizer, keys: Collection[str]) -> SentState | None:
        """Right after a step, a way to tell that the next `send` would do nothing, unless a write could go unseen."""
        if not isinstance(optimizer.state, dict) or any(type(entry) is not dict for entry in optimizer.state.values()):
            return None
        values = (value for key in keys for value in self._entry(optimizer, key).values())
        only_handles = all(type(value) in (StateHandle, int, float, bool, type(None)) for value in values)
        if not only_handles or any(self._mirrors[key].memory for key in keys):
            return None
        return SentState(optimizer, keys, self.touches)

    def _mirror(self, key: str, entry: State) -> None:
        """Make handles of the ordinary tensors in an entry, whose values the workers have."""
        self.touches += 1
        self._mirrors[key] = mirror = _Mirror()
        for place, tensor in _tensors(entry).items():
            mirror.memory[place], mirror.checksums[place] = beside(tensor, tensor), checksum(on_host(tensor))
            if own_class(tensor) is torch.Tensor:
                fill(self._make_handle(tensor, key, place), sealed_placeholder(tensor))
        mirror.signature = _signature(entry)

    def _make_handle(self, tensor: torch.Tensor, key: str, place: Any) -> torch.Tensor:
        self._mirrors[key].handles[place] = give_target(tensor, StateHandle, (self, key, place))
        return tensor

    def follow_step(self, optimizer: Optimizer, keys: Collection[str], *, same_layout: bool) -> None:
        """Show in an optimizer's table what its step has made of these parameters' state.

        Unless it has the `same_layout`, the state may have other names, shapes or plain numbers than before.
        """
        for key, entry in self._driver.outlines(() if same_layout else keys).items():
            if entry["state"] or self._entry(optimizer, key):
                self._reshape(optimizer.state.setdefault(self._weights.tensors[key], {}), key, entry["state"])
        if not same_layout:
            place_steps(optimizer)
        for key, entry in self._driver.read([key for key in keys if self._mirrors[key].memory], ["state"]).items():
            self._receive(key, entry["state"], stepped=True)

    def follow_workers(self, optimizer: Optimizer) -> None:
        """Show in an optimizer's table the state that was written to the workers in the place of its own."""
        self._last_sent.clear()
        keys = [key for key in self._mirrors if self._mirrors_workers(key, self._entry(optimizer, key))]
        own = {self._weights.key_of(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        self.follow_step(optimizer, [key for key in keys if key in own], same_layout=False)

    def _reshape(self, entry: State, key: str, outline: State) -> None:
        """`outline` has a tensor without elements, and of one more dimension, for each tensor of the state."""
        parameter, before, tensors = self._weights.tensors[key], _tensors(entry), {}
        self.touches += 1
        for place, empty in _tensors(outline).items():
            like = empty.new_empty(()).expand(empty.shape[1:])
            tensor = before.get(place)
            if tensor is None or (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
                self._mirrors[key].memory.pop(place, None)
                home = like if place[0] == "step" else parameter
                tensor = show(sealed_placeholder(like, real_device(home)), shown_device(home))
                self._make_handle(tensor, key, place)
            tensors[id(empty)] = tensor
        entry.update(map_tensors(lambda empty: tensors[id(empty)], outline))
        for name in entry.keys() - outline.keys():
            del entry[name]
        self._mirrors[key].signature = _signature(entry)
