"""The model's parameters and buffers, seen from the driver, while workers hold their values."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from planner.errors import CaptureError, ConfigError
from planner.program.files import checksum
from planner.runtime.store import Entry
from planner.train.engine import Engine
from planner.train.handles import Handle, Link, link_of, make_handle, make_ordinary, new_handle, unhandled


def _driver_grad(tensor: torch.Tensor) -> torch.Tensor | None:
    with unhandled():
        return torch.Tensor.grad.__get__(tensor)  # type: ignore[union-attr]


def _set_driver_grad(tensor: torch.Tensor, value: torch.Tensor | None) -> None:
    with unhandled():
        torch.Tensor.grad.__set__(tensor, value)  # type: ignore[union-attr]


class Weights:
    """Only tensors that a captured call uses become handles. The others stay ordinary, and train on the driver."""

    def __init__(self, engine: Engine, tell: Callable[[str], None], changed: Callable[[bool], None]) -> None:
        """`changed` is called after a write, with whether it was to a parameter."""
        self._engine, self.tell, self._changed = engine, tell, changed
        self.tensors: dict[str, torch.Tensor] = {}
        self.with_grad: set[str] = set()
        self.grads_hidden = False
        """While the driver's optimizer steps, so that it passes over what the workers have stepped."""
        self._classes: dict[str, type[torch.Tensor]] = {}
        self._aliases: dict[tuple[str, str], weakref.WeakValueDictionary[int, torch.Tensor]]
        self._aliases = defaultdict(weakref.WeakValueDictionary)
        self._pinned: dict[tuple[str, str], tuple[torch.Tensor, int]] = {}
        """Each with its checksum, since a write through `.data` or NumPy leaves no other trace."""
        self._lent: list[tuple[weakref.ref[torch.Tensor], Link]] = []
        """What `state_dict` gave out."""
        self._buffers: dict[str, torch.Tensor] = {}
        self._norms: dict[float, dict[str, float]] = {}

    def key_of(self, tensor: torch.Tensor) -> str | None:
        link = link_of(tensor)
        return link.key if link and link.owner is self else None

    def adopt(self, key: str, tensor: torch.Tensor) -> None:
        """The workers have been given its value and gradient."""
        if tensor.grad is not None:
            self.with_grad.add(key)
            tensor.grad = None
        self.tensors[key], self._classes[key] = tensor, type(tensor)
        make_handle(tensor, Link(self, key, "weight"))

    def release(self, key: str, entry: Entry) -> None:
        """Make a tensor ordinary again."""
        self._unpin(self._pinned.keys() & {(key, "weight"), (key, "grad")})
        tensor = self.tensors.pop(key)
        values = {
            part: entry[part] if entry[part] is None else entry[part].to(tensor.device) for part in ("weight", "grad")
        }
        for part, value in values.items():
            self._detach_aliases(key, part, value)
        make_ordinary(tensor, values["weight"], self._classes.pop(key))
        if values["grad"] is not None:
            tensor.grad = values["grad"]
        self.with_grad.discard(key)
        self._buffers.pop(key, None)

    @contextmanager
    def at_home(self, *, values: bool) -> Iterator[None]:
        """An ordinary model for a while. Without `values`, parameters are memory that is never touched."""
        self.flush()
        fetched = self.read(
            [k for k, t in self.tensors.items() if values or not isinstance(t, nn.Parameter)], ["weight"]
        )
        try:
            for key, tensor in self.tensors.items():
                value = fetched.pop(key)["weight"] if key in fetched else torch.empty(tensor.shape, dtype=tensor.dtype)
                make_ordinary(tensor, value.to(tensor.device), self._classes[key])
            yield
        finally:
            for key, tensor in self.tensors.items():
                if not isinstance(tensor, Handle):
                    make_handle(tensor, Link(self, key, "weight"))

    def flush(self) -> None:
        """Send on what was changed here: pinned values, and gradients of what was computed on the driver."""
        self._write_back()
        with unhandled():
            touched = [key for key, tensor in self.tensors.items() if torch.Tensor.grad.__get__(tensor) is not None]  # type: ignore[union-attr]
        for key in touched:
            self._send_driver_grad(key)

    def _write_back(self, keys: Collection[str] | None = None) -> None:
        for (key, part), (value, before) in list(self._pinned.items()):
            if (keys is None or key in keys) and (now := checksum(value)) != before:
                self._send(key, part, value)
                self._pinned[key, part] = value, now

    def lend(self, link: Link) -> torch.Tensor:
        """A real tensor for as long as its value is current. If it is still held after that, it becomes a handle."""
        tensor = link.of(self.fetch(link.key, link.part, pin=True)).detach()
        self._lent.append((weakref.ref(tensor), link))
        return tensor

    def _unpin(self, slots: Collection[tuple[str, str]]) -> None:
        for slot in slots:
            del self._pinned[slot]
        lent, self._lent = self._lent, []
        for reference, link in lent:
            if (tensor := reference()) is not None and (link.key, link.part) in self._pinned:
                self._lent.append((reference, link))
            elif tensor is not None:
                self._register(make_handle(tensor, link), link)

    def _send_driver_grad(self, key: str) -> None:
        tensor = self.tensors[key]
        if (gradient := _driver_grad(tensor)) is not None:
            total = gradient + self.fetch(key, "grad") if key in self.with_grad else gradient
            self.store(key, "grad", total.detach().to_dense())
            _set_driver_grad(tensor, None)

    def outdate(self, buffers: Iterable[str] = ()) -> None:
        """The workers are about to change values or gradients."""
        self._write_back()
        self._unpin(list(self._pinned))
        self._norms.clear()
        for key in buffers:
            self._buffers.pop(key, None)

    def read(self, keys: Collection[str], parts: Sequence[str]) -> dict[str, Entry]:
        self._write_back(keys)
        return self._engine.read(keys, parts) if keys else {}

    def buffer(self, key: str) -> torch.Tensor:
        """A small buffer that the driver computes with at every call."""
        self._write_back([key])
        if key not in self._buffers:
            self._buffers[key] = self.fetch(key, "weight")
        return self._buffers[key]

    def pin(self, keys: Iterable[str], part: str = "weight") -> None:
        """Keep values here until the workers next change them. Writes to them until then are not lost."""
        for key, entry in self.read([key for key in keys if (key, part) not in self._pinned], [part]).items():
            with torch.inference_mode(False):
                value = entry[part].to(self.tensors[key].device).contiguous()
            self._pinned[key, part] = value, checksum(value)

    def fetch(self, key: str, part: str, *, pin: bool = False) -> torch.Tensor:
        if pin:
            self.pin([key], part)
            return self._pinned[key, part][0]
        return self.read([key], [part])[key][part].to(self.tensors[key].device).contiguous()

    def store(self, key: str, part: str, value: torch.Tensor) -> None:
        self._send(key, part, value)
        self._unpin(self._pinned.keys() & {(key, part)})

    def _send(self, key: str, part: str, value: torch.Tensor) -> None:
        self._engine.change("write", {key: {part: value.detach()}})
        if part == "grad":
            self.with_grad.add(key)
            self._norms.clear()
        else:
            self._buffers.pop(key, None)
            self._changed(isinstance(self.tensors[key], nn.Parameter))

    def rebind(self, key: str, part: str, value: torch.Tensor | None) -> None:
        """`tensor.data = value` or `tensor.grad = value`. What was taken from the old one keeps its values."""
        tensor = self.tensors[key]
        if value is not None:
            if (value.shape, value.dtype, value.device) != (tensor.shape, tensor.dtype, tensor.device):
                raise ConfigError(
                    f"{key} is on a worker, and cannot become {value.dtype} {list(value.shape)} on {value.device}. "
                    "Convert or resize the model before `parallelize`, or after `pipe.close()`. Devices are chosen in "
                    "the cluster file, so the model needs no `.to(device)`."
                )
            value = value.detach().clone()
        self._write_back([key])
        self._pinned.pop((key, part), None)
        self._lent = [(reference, link) for reference, link in self._lent if (link.key, link.part) != (key, part)]
        if self._aliases.get((key, part)):
            self._detach_aliases(key, part, self.fetch(key, part))
        if part == "grad":
            _set_driver_grad(tensor, None)
        if value is not None:
            self.store(key, part, value)
        elif key in self.with_grad:
            self.edit_grad("drop", (), key)
            self.with_grad.remove(key)

    def _detach_aliases(self, key: str, part: str, value: torch.Tensor | None) -> None:
        for alias in list(self._aliases.pop((key, part), {}).values()):
            if (link := link_of(alias)) and value is not None:
                make_ordinary(alias, link.of(value if link.view is None else value.contiguous()))

    def alias(self, link: Link, like: torch.Tensor) -> torch.Tensor:
        return self._register(new_handle(like, link), link)

    def _register(self, alias: torch.Tensor, link: Link) -> torch.Tensor:
        self._aliases[link.key, link.part][id(alias)] = alias
        return alias

    def grad_of(self, key: str) -> torch.Tensor | None:
        self._send_driver_grad(key)
        if self.grads_hidden or key not in self.with_grad:
            return None
        return self.alias(Link(self, key, "grad"), self.tensors[key])

    def edit_grad(self, edit: str, arguments: tuple[Any, ...], key: str) -> None:
        self.outdate()
        self._engine.edit(edit, arguments, key)

    def grad_norm(self, key: str, order: float) -> float:
        """Whoever asks for one norm is about to ask for all."""
        self._send_driver_grad(key)
        if order not in self._norms:
            self.flush()
            self._norms[order] = self._engine.norms(order, self.with_grad)
        return self._norms[order][key]


def refuse_foreign_tensors(tensors: dict[str, torch.Tensor], owner: Weights | None) -> None:
    for name, tensor in tensors.items():
        if isinstance(tensor, Handle) and (owner is None or owner.key_of(tensor) is None):
            raise ConfigError(f"{name} already belongs to another pipeline. Call `close()` on that one first.")
    plain = [tensor for tensor in tensors.values() if not isinstance(tensor, Handle)]
    names = {id(tensor): name for name, tensor in tensors.items()}
    spans: list[tuple[int, int, str]] = []
    for tensor in plain:
        if tensor.is_meta:
            raise ConfigError(f"{names[id(tensor)]} is on the meta device. Pass `weights=` with its safetensors files.")
        if tensor.layout == torch.strided and not isinstance(tensor, nn.UninitializedParameter) and tensor.numel():
            extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((tensor.data_ptr(), tensor.data_ptr() + extent * tensor.element_size(), names[id(tensor)]))
    spans.sort()
    for (_, end, name), (start, _, other) in pairwise(spans):
        if start < end and any(isinstance(tensors[each], nn.Parameter) for each in (name, other)):
            raise CaptureError(
                f"{name} and {other} are different tensors in the same memory, which workers cannot share. To tie "
                "them, assign the same Parameter to both; otherwise clone one."
            )


def materialise_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A `state_dict` hook. It holds nothing, so a copy of the model may keep it."""
    links = {
        name: link for name, value in state.items() if not isinstance(value, nn.Parameter) and (link := link_of(value))
    }
    for owner in {link.owner for link in links.values()}:
        assert isinstance(owner, Weights)
        own = {name: link for name, link in links.items() if link.owner is owner}
        owner.pin({link.key for link in own.values()})
        state.update({name: owner.lend(link) for name, link in own.items()})
