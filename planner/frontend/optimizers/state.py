"""An optimizer's state, which reads as if it were on the driver while the workers hold it."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from planner.driver.recovery import RecoveringDriver
from planner.frontend.tensors.host_backed import beside, on_host
from planner.frontend.tensors.weights import Weights
from planner.program.files import checksum
from planner.program.nested import map_tensors


class _Fetching(defaultdict[Any, Any]):
    """`optimizer.state`. Whatever looks into it first has the entries fetched."""

    fetch: Callable[[Iterable[Any] | None], None]

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy


def _fetching(name: str, one: bool) -> Callable[..., Any]:
    def method(self: _Fetching, *args: Any, **kwargs: Any) -> Any:
        self.fetch(args[:1] if one else None)
        return getattr(defaultdict, name)(self, *args, **kwargs)

    return method


for _name in ("__getitem__", "__setitem__", "__delitem__", "__contains__", "get", "pop", "setdefault"):
    setattr(_Fetching, _name, _fetching(_name, one=True))
for _name in ("__iter__", "__len__", "__repr__", "__eq__", "items", "keys", "values", "clear", "update", "popitem"):
    setattr(_Fetching, _name, _fetching(_name, one=False))


def _signature(state: dict[str, Any]) -> Any:
    return map_tensors(lambda tensor: (tensor.shape, checksum(on_host(tensor))), state)


def put_state(table: dict[Any, Any], parameter: torch.Tensor, state: dict[str, Any]) -> dict[str, Any]:
    """Enter a parameter's state in an optimizer's table, on its device, without fetching anything."""
    state = {k: v if k == "step" else map_tensors(lambda t: beside(parameter, t), v) for k, v in state.items()}
    if state:
        dict.__setitem__(table, parameter, state)
    else:
        dict.pop(table, parameter, None)
    return state


def place_steps(optimizer: Optimizer) -> None:
    """Put the counts of steps beside the parameters where torch wants them there. They come back on the CPU."""
    for parameter in _with_steps_beside(optimizer):
        _place_step(dict.get(optimizer.state, parameter, {}), parameter)


def _with_steps_beside(optimizer: Optimizer) -> list[torch.Tensor]:
    groups = (group for group in optimizer.param_groups if group.get("fused") or group.get("capturable"))
    return [parameter for group in groups for parameter in group["params"]]


def _place_step(state: dict[str, Any], parameter: torch.Tensor) -> None:
    if torch.is_tensor(state.get("step")):
        state["step"] = state["step"].to(parameter.device)


class RemoteState:
    """The part of one optimizer's state that is on the workers. They have room for one state of each parameter."""

    def __init__(self, weights: Weights, driver: RecoveringDriver) -> None:
        self._weights, self._driver = weights, driver
        self._table: Callable[[], _Fetching | None] = lambda: None
        self._keys: set[str] = set()
        self._steps_beside: set[int] = set()
        self._fetched: dict[str, Any] = {}
        """The signature of each state that is on the driver as well, where the script may change it."""

    def follow(self, optimizer: Optimizer) -> None:
        """Notice that the script has replaced the optimizer's table, as `load_state_dict` does."""
        if optimizer.state is not self._table():
            self.bring_back(self._keys)

    def only_remote(self) -> set[str]:
        """The parameters whose state is on the workers alone."""
        return self._keys - self._fetched.keys()

    def holds_any(self, keys: Collection[str]) -> bool:
        """Whether the workers' state for any of these parameters is this optimizer's."""
        return not self._keys.isdisjoint(keys)

    def _fetch(self, parameters: Iterable[Any] | None) -> None:
        keys = self._keys if parameters is None else self._keys & {self._weights.key_of(p) for p in parameters}
        self._fetch_keys(keys)

    def _fetch_keys(self, keys: Iterable[str]) -> None:
        if self._table() is not None:
            for key, entry in self._driver.read([key for key in keys if key not in self._fetched], ["state"]).items():
                self.receive(key, entry["state"])

    def receive(self, key: str, state: dict[str, Any]) -> None:
        """Take the workers' state for a parameter, if it is this optimizer's and is not here yet."""
        if key in self._keys and key not in self._fetched and (table := self._table()) is not None:
            state = put_state(table, parameter := self._weights.tensors[key], state)
            if id(parameter) in self._steps_beside:
                _place_step(state, parameter)
            self._fetched[key] = _signature(state)

    def bring_back(self, keys: Iterable[str]) -> None:
        """Keep the state of these parameters on the driver from now on."""
        keys = self._keys.intersection(keys)
        self._fetch_keys(keys)
        self.forget(keys)

    def forget(self, keys: Iterable[str]) -> None:
        """Give up the workers' state for these parameters."""
        for key in list(keys):
            self._keys.discard(key)
            self._fetched.pop(key, None)

    def send(self, optimizer: Optimizer, keys: Collection[str]) -> None:
        """Have the true state of these parameters on the workers alone. No other optimizer may have its own there."""
        if (table := self._table()) is not optimizer.state or table is None:
            optimizer.state = table = _Fetching(dict, dict.items(optimizer.state))
            table.fetch, self._table = self._fetch, weakref.ref(table)
        here = [key for key in keys if key not in self._keys or key in self._fetched]
        self._steps_beside = set(map(id, _with_steps_beside(optimizer))) if here else self._steps_beside
        states = {key: dict(dict.get(table, self._weights.tensors[key], {})) for key in here}
        self._driver.write({k: {"state": s} for k, s in states.items() if _signature(s) != self._fetched.get(k)})
        self.forget(here)
        self._keys.update(here)
        for key in here:
            dict.pop(table, self._weights.tensors[key], None)

    def close(self, optimizer: Optimizer) -> None:
        """Leave the optimizer an ordinary table."""
        self.forget(self._keys)
        place_steps(optimizer)
        if optimizer.state is self._table():
            optimizer.state = defaultdict(dict, dict.items(optimizer.state))
