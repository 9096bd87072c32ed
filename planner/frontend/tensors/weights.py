"""The model's parameters and buffers, seen from the driver, while workers hold their values."""

from __future__ import annotations

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, compress, repeat
from typing import Any

import torch
from torch import nn

from planner import patches
from planner.capture.call import weights_of
from planner.driver.interface import JobDriver
from planner.driver.interrupts import uninterrupted
from planner.errors import ConfigError
from planner.frontend.tensors.aliases import aliased
from planner.frontend.tensors.bulk import ParameterListing, gradients_in_bulk
from planner.frontend.tensors.copies import Copies, Slot
from planner.frontend.tensors.derived import BEFORE_CHANGE
from planner.frontend.tensors.handles import (
    Handle,
    ParameterHandle,
    Target,
    fill,
    guard_handles,
    make_handle,
    make_ordinary,
    sealed_placeholder,
    target_of,
)
from planner.frontend.tensors.hooks import muted
from planner.frontend.tensors.host_backed import (
    beside,
    leave_gpu,
    on_host,
    real_device,
    show,
    shown_device,
)
from planner.frontend.tensors.sparse_gradients import SparseGradients
from planner.frontend.tensors.threads import Turns, operators_under_way, plain_class
from planner.program.torch_internals import become, gradient_hooks, in_graph, unhandled
from planner.protocol.job_messages import GRADIENT_EDITS, WeightParts

_DATA: Any = torch.Tensor.data
_GRAD: Any = torch.Tensor.grad
"""What a handle really has, behind the properties of its class."""
SMALL_WEIGHT_BYTES = 2**16
"""A smaller frozen weight is simply copied, to the driver and into each snapshot."""


class Weights:
    """Turns the tensors that a captured call uses into handles, and back. The others train on the driver.

    For a step on the driver, parameters are ordinary tensors again, and they stay so until the workers need them.
    """

    release_all: Callable[[], None]
    """Makes all ordinary again, with their optimizer state. The workers cannot follow a change of shape or dtype."""

    def __init__(
        self, driver: JobDriver, tell: Callable[[str], None], changed: Callable[[bool, list[str]], None]
    ) -> None:
        """`changed` is called after a write, with whether it was to a parameter, and with its key."""
        self._driver, self.tell, self._changed = driver, tell, changed
        self.copies, self.patches = Copies(self), patches.together([guard_handles(), gradients_in_bulk()])
        """The holds on patches, which last until this is closed or dropped."""
        self.lock: AbstractContextManager[None] = driver.lock
        self.tensors: dict[str, torch.Tensor] = {}
        self.on_driver: set[str] = set()
        """The parameters that are ordinary tensors for now."""
        self.lent_keys: set[str] = set()
        """The weights that are ordinary tensors for one forward."""
        self.buffer_writes = 0
        """How often such a forward has changed a buffer."""
        self.hooked: set[str] = set()
        """The handles that may have gradient hooks."""
        self.is_choosing = False
        """Whether a backward pass is running whose `inputs` have parameters."""
        self.listing: ParameterListing | None = None
        """That of the module whose gradients were last clipped or dropped."""
        self._keys: dict[int, str] = {}
        self._classes: dict[str, type[torch.Tensor]] = {}
        self._placeholders: dict[str, torch.Tensor] = {}
        self._aliases: dict[Slot, weakref.WeakValueDictionary[int, torch.Tensor]]
        self._aliases = defaultdict(weakref.WeakValueDictionary)
        self._held_grads: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()
        """The ordinary tensors that were gradients, or were made so. They stay that while the script holds them."""
        self._graph_grads: dict[str, torch.Tensor] = {}
        """Those of them that have a graph, from `create_graph=True`. They stay until they are replaced."""
        self._unchanged: dict[str, torch.Tensor] = {}
        """Small buffers and frozen weights, whose values are known here until they next change."""
        self._norms: dict[float, dict[str, float]] = {}
        self._computes_grads = False
        """Whether autograd has ever left a gradient on a handle. Sent before a call's, it saves fetching the sum."""
        self._sparse = SparseGradients()
        self.patches.enter_context(self._sparse.guard())

    @property
    def densified(self) -> set[str]:
        """The fetched gradients that are sparse in PyTorch, and that have come out of a snapshot as dense ones."""
        dense = {key for key, indices in self._sparse.indices.items() if indices is None}
        return (dense & self._driver.sparse_keys) - self._sparse.made_dense if dense else dense

    @property
    def with_grad(self) -> set[str]:
        """The parameters that have a gradient. To know them, it waits for the backwards that are under way."""
        return self._driver.with_grad

    @property
    def has_gradients(self) -> bool:
        """Whether the workers hold gradients beside those of the calls that are under way."""
        return self._driver.has_gradients

    def key_of(self, tensor: torch.Tensor) -> str | None:
        """The name under which the workers hold this parameter or buffer, if they do."""
        return self._keys.get(id(tensor))

    def keys_of(self, tensors: Iterable[torch.Tensor]) -> list[str]:
        """The names of those tensors that the workers hold."""
        return list(filter(None, map(self._keys.get, map(id, tensors))))

    def class_of(self, key: str) -> type[torch.Tensor]:
        """The class that a handle had as an ordinary tensor."""
        return self._classes[key]

    def adopt(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Make handles of tensors whose values and gradients the workers have been given."""
        in_use = tensors if operators_under_way() else (key for key, tensor in tensors.items() if in_graph(tensor))
        for key in aliased(tensors).union(in_use):
            self.copies.share(Slot(key, "weight"), tensors[key])
        for key, tensor in tensors.items():
            if tensor.grad is not None:
                self.with_grad.add(key)
                self._sparse.keep(key, tensor.grad)
                if tensor.grad.is_sparse:  # The workers were given a dense one.
                    self.copies.update(Slot(key, "grad"), tensor.grad.to_dense())
                else:
                    self._held_grads[key] = tensor.grad
                    self.copies.share(Slot(key, "grad"), tensor.grad)
            self.tensors[key], self._keys[id(tensor)], self._classes[key] = tensor, key, plain_class(tensor)
            self._placeholders[key] = sealed_placeholder(tensor)
            if not tensor.requires_grad and tensor.nbytes < SMALL_WEIGHT_BYTES:
                self._unchanged[key] = on_host(tensor).to("cpu", copy=True)
            self._make_handle(key)

    def _make_handle(self, key: str) -> torch.Tensor | None:
        """Make a tensor a handle, and take its gradient from it. From then on other threads wait for the lock.

        It keeps the memory of its copy, if it has one: a graph, or another thread, may be reading it.
        """
        tensor, slot = self.tensors[key], Slot(key, "weight")
        if tensor.requires_grad and in_graph(tensor):
            self._watch_accumulation(key)
        self.hooked.update([key] * any(gradient_hooks(tensor)))
        make_handle(tensor, Target(self, slot))
        with unhandled():
            grad = _GRAD.__get__(tensor)
            _GRAD.__set__(tensor, None)
        self.copies.note_handle(slot, tensor) if slot in self.copies else self.empty(tensor, key)
        return None if grad is None else show(grad, shown_device(tensor))

    def empty(self, handle: torch.Tensor, key: str) -> None:
        """Give a handle its placeholder for memory."""
        fill(handle, self._placeholders[key])

    def _watch_accumulation(self, key: str) -> None:
        """Let what an earlier graph adds to a gradient show at once in memory that the script holds."""

        def collect(*_: object) -> None:
            with self.lock:
                if Slot(key, "grad") in self.copies:
                    self._collect_driver_grads([key])

        with torch.inference_mode(False), torch.enable_grad():
            node: Any = torch.autograd.graph.get_gradient_edge(self.tensors[key]).node
        if node.metadata.get("watcher") is not self:
            node.metadata["watcher"] = self
            node.register_hook(collect)

    def _make_ordinary(self, key: str, weight: torch.Tensor, grad: torch.Tensor | None) -> None:
        self._detach_aliases(Slot(key, "weight"), weight)
        if grad is not None:
            held = self._grad_tensor(key)
            self._detach_aliases(Slot(key, "grad"), grad)
            grad = grad if held is None or grad.is_sparse else held
        self._held_grads.pop(key, None)
        self._graph_grads.pop(key, None)
        if grad is not None and shown_device(grad) and not shown_device(weight):  # The script has assigned `.data`.
            grad = beside(weight, grad)
        make_ordinary(self.tensors[key], weight, self._classes[key])
        self.tensors[key].grad = grad

    def release(self, key: str, entry: WeightParts) -> None:
        """Make a tensor ordinary for good. `entry` has its values, unless it is on the driver already."""
        tensor, values = self.tensors[key], []
        for part in ("weight", "grad"):
            memory, value = self.copies.pop(Slot(key, part), for_good=True), entry[part]
            if key not in self.on_driver and value is not None:
                value = beside(self._placeholders[key], value)
                if memory is not None:
                    value = memory if torch.equal(memory, value) else memory.copy_(value)
            values.append(value)
        if key not in self.on_driver:
            self._make_ordinary(key, values[0], self._sparse.as_sparse(values[1], entry.get("sparse_indices")))
        self._sparse.forget([key])
        del self.tensors[key], self._keys[id(tensor)], self._classes[key], self._placeholders[key]
        self.on_driver.discard(key)
        self.hooked.discard(key)
        self.with_grad.discard(key)
        self._unchanged.pop(key, None)
        self.listing = None

    @contextmanager
    def to_ourselves(self, model: nn.Module) -> Iterator[Turns]:
        """A context in which another thread waits for the lock if it looks into the model, or uses a weight of it."""
        ordinary = [each for each in (*model.parameters(), *model.buffers()) if not isinstance(each, Handle)]
        with self.lock, (turns := Turns(self.lock)).taken(model, ordinary):
            yield turns

    @contextmanager
    def as_ordinary(self, model: nn.Module) -> Iterator[None]:
        """Give a capture an ordinary model, for which other threads wait."""
        with self.to_ourselves(model) as turns, muted(model.parameters()):
            self.flush()
            own = {key: each for each in weights_of(model).values() if (key := self.key_of(each))}
            fetched = self.read([Slot(key, "weight") for key in own])
            with unhandled():
                before = {key: _DATA.__get__(tensor) for key, tensor in own.items()}
            try:
                for key, tensor in own.items():
                    make_ordinary(tensor, fetched.pop(Slot(key, "weight")), turns.waiting_class(self._classes[key]))
                yield
            finally:
                with uninterrupted():
                    for key, tensor in own.items():
                        if not isinstance(tensor, Handle):
                            show(tensor, shown_device(self._placeholders[key]))
                            fill(make_handle(tensor, Target(self, Slot(key, "weight"))), before[key])

    @contextmanager
    def lent(self, keys: Collection[str]) -> Iterator[None]:
        """A context in which these handles are ordinary tensors on the memory of their copies, for a forward here.

        What it writes to them reaches the workers, and so do the gradients of the graphs that it leaves.
        """
        grads = {key: self.grad_of(key) for key in keys}
        values = self.copies.fetch([Slot(key, "weight") for key in keys])
        self.lent_keys.update(keys)
        try:
            for slot, value in values.items():
                make_ordinary(tensor := self.tensors[slot.key], self.copies.share(slot, value), self._classes[slot.key])
                if (grad := grads[slot.key]) is not None and real_device(grad) != real_device(tensor):
                    grads[slot.key] = beside(tensor, grad.clone())  # The script has assigned memory on the other side.
                with unhandled():
                    _GRAD.__set__(tensor, grads[slot.key])
            yield
        finally:
            self._take_back(values, grads)

    def _take_back(self, values: Mapping[Slot, torch.Tensor], grads: Mapping[str, torch.Tensor | None]) -> None:
        assigned: list[tuple[Slot, torch.Tensor | None]] = []
        with uninterrupted():
            self.lent_keys.difference_update(grads)
            for slot, value in values.items():
                if not isinstance(tensor := self.tensors[slot.key], Handle):
                    with unhandled():
                        if (grad := _GRAD.__get__(tensor)) is not grads[slot.key]:
                            assigned.append((Slot(slot.key, "grad"), grad))
                        _GRAD.__set__(tensor, None)
                    if not on_host(tensor).is_set_to(on_host(value)):
                        assigned.append((slot, tensor.detach()))
                        fill(tensor, value)
                    self._make_handle(slot.key)
        for slot, given in assigned:
            self.rebind(slot, given, same_tensor=slot.part == "weight")
        changed, self._changed = self._changed, self._count_buffer_write
        try:  # As on the workers, the model's own updates of its buffers do not spoil the backward of an earlier call.
            self.copies.write_back(slot for slot in values if not isinstance(self.tensors[slot.key], nn.Parameter))
        finally:
            self._changed = changed

    def _count_buffer_write(self, *_: object) -> None:
        self.buffer_writes += 1
        self._driver.release_call()

    def bring_to_driver(self, keys: Iterable[str]) -> None:
        """Make these parameters ordinary tensors, with their gradients, until the next `flush`."""
        keys = [key for key in keys if key not in self.on_driver]
        self._collect_driver_grads(keys)
        grads = [key for key in keys if key in self.with_grad]
        values = self.copies.fetch([*(Slot(key, "weight") for key in keys), *(Slot(key, "grad") for key in grads)])
        with uninterrupted():
            for key in keys:
                weight, grad = self.copies.share(Slot(key, "weight"), values[Slot(key, "weight")]), None
                if key in self.with_grad:
                    grad = values[slot := Slot(key, "grad")]
                    if slot not in self.copies and grad.stride() != weight.stride():  # Fused kernels walk memory.
                        grad = torch.empty_like(weight).copy_(grad)
                    grad = self.copies.share(slot, grad)
                    grad = grad if (sparse := self._as_sparse(key, grad)) is None else sparse
                self._make_ordinary(key, weight, grad)
                self.on_driver.add(key)

    def take_from_driver(self) -> None:
        """Make handles again of the parameters that are on the driver. The next `flush` sends their values."""
        if not self.on_driver:
            return
        pairs = ((self.tensors[key], self._placeholders[key]) for key in self.on_driver)
        if any((now.shape, now.dtype) != (before.shape, before.dtype) for now, before in pairs):
            return self.release_all()
        for key in self.on_driver:
            self._refuse_conversion(key, self.tensors[key])
        with uninterrupted():
            while self.on_driver:
                tensor = self.tensors[key := self.on_driver.pop()]
                self.copies.replace(Slot(key, "weight"), tensor, cached=True)
                self._replace_grad(key, self._make_handle(key))

    def flush(self, *, all_of_them: bool = True) -> None:
        """Send the workers what was changed here. Without `all_of_them`, parameters on the driver stay there."""
        if all_of_them:
            self.take_from_driver()
        self._collect_driver_grads()
        self.copies.settle()

    def flush_copies(self) -> None:
        """Flush for a call or its backward. Gradients that autograd has left on handles need not go with that.

        The call only adds to them, and whatever reads, edits or uses a gradient collects them first.
        """
        if self._computes_grads or self.copies or self.on_driver or self._held_grads or self._sparse.indices:
            self.flush()

    @contextmanager
    def changing(self, *, weights: Collection[str] = (), grads: Collection[str] = ()) -> Iterator[None]:
        """Surround a command that changes these on the workers. A step may also rescale its weights' gradients."""
        self.flush() if weights else self.flush_copies()
        self._norms.clear()
        for key in weights:
            if key in self.tensors and (keep := vars(self.tensors[key]).pop(BEFORE_CHANGE, None)):
                keep()
            self._forget_value(key)
        slots = (Slot(key, part) for part, keys in (("weight", weights), ("grad", grads)) for key in keys)
        self._sparse.forget(chain(weights, grads))
        with self.copies.changing(slots, perhaps=(Slot(key, "grad") for key in weights)):
            yield

    def _with_grads_here(self) -> list[str]:
        """The weights whose gradient the driver may have added to or replaced."""
        with unhandled():
            left = map(operator.is_not, map(_GRAD.__get__, self.tensors.values()), repeat(None))
            keys = dict.fromkeys([*compress(self.tensors, left), *self._sparse.indices, *(self._held_grads or ())])
        return [key for key in keys if key in self.tensors]

    def _collect_driver_grads(self, keys: Iterable[str] | None = None) -> None:
        """Add in the gradients of what was computed on the driver, which autograd has left on these handles, or any."""
        keys = [key for key in (self._with_grads_here() if keys is None else keys) if key not in self.lent_keys]
        for key in keys if self._held_grads else ():
            held, slot = self._held_grads.get(key), Slot(key, "grad")
            if held is not None and not held.is_set_to(self.copies.fetch([slot])[slot]):  # Its `.data` was assigned.
                self._refuse_conversion(key, held)
                self.copies.replace(slot, held)
        for key, grad in self._sparse.written(keys).items():
            self.copies.update(Slot(key, "grad"), grad.to_dense())
        with unhandled():
            found = {key: grad for key in keys if (grad := _GRAD.__get__(self.tensors[key])) is not None}
        self._computes_grads |= not self.on_driver.issuperset(found)
        for key, grad in found.items():
            if key not in self.on_driver and grad.requires_grad:
                with torch.enable_grad(), unhandled():
                    _GRAD.__set__(self.tensors[key], None)
                    earlier = self.take_grads([key]).get(key)
                    total = grad if earlier is None else earlier + grad
                self._replace_grad(key, show(total, shown_device(self._placeholders[key])))
            elif key not in self.on_driver:
                slot, total = Slot(key, "grad"), beside(self._placeholders[key], grad.to_dense())
                total = total + self.copies.fetch([slot])[slot] if key in self.with_grad else total
                earlier = self._as_sparse(key, self.copies.fetch([slot])[slot]) if key in self.with_grad else None
                stays_sparse = grad.is_sparse and (earlier is not None or key not in self.with_grad)
                self._sparse.keep(key, (grad if earlier is None else earlier + grad) if stays_sparse else total)
                with uninterrupted():
                    self.copies.update(slot, total)
                    self.with_grad.add(key)
                    with unhandled():
                        _GRAD.__set__(self.tensors[key], None)

    def read(self, slots: Collection[Slot]) -> dict[Slot, torch.Tensor]:
        """The workers' values, whatever the copies hold."""
        wanted = [key for key, part in slots if part == "weight" and key not in self._unchanged]
        weights = self._driver.read(wanted, ["weight"])
        grads = self._driver.read([key for key, part in slots if part == "grad"], ["grad", "sparse_indices"])
        self._sparse.indices |= {key: entry["sparse_indices"] for key, entry in grads.items()}
        values = {}
        with torch.inference_mode(False):
            for key, part in slots:
                entry = (weights if part == "weight" else grads).get(key) or {part: self._unchanged[key].clone()}
                values[Slot(key, part)] = beside(self._placeholders[key], entry[part])
        return values

    def _forget_value(self, key: str) -> None:
        """Drop what is known here of a weight that is about to change."""
        self._unchanged.pop(key, None)
        for alias in list(self._aliases.get(Slot(key, "weight"), {}).values()) if self._aliases else ():
            if target_of(alias):
                self.empty(alias, key)

    def detach(self, slot: Slot) -> torch.Tensor:
        """What `state_dict` has of a weight. For a frozen one that a file holds, nothing travels until it is read."""
        sources = self._driver.sources
        if slot in self.copies or (source := sources.valid_for(slot.key)) is None:
            return self.copies.lend(slot)
        handle = self.alias(Target(self, slot, detached=True))
        if real_device(handle).type == "cpu":
            with torch.inference_mode(False):  # For code that reads its memory behind torch's back.
                fill(handle, source.mapped(sources.folder))
        return handle

    def write(self, values: Mapping[Slot, torch.Tensor]) -> None:
        """Replace the workers' values."""
        entries: dict[str, WeightParts] = defaultdict(dict)
        self._norms.clear()
        for (key, part), value in values.items():
            entries[key][part] = on_host(value)
            if part == "weight":
                self._forget_value(key)
                self._changed(isinstance(self.tensors[key], nn.Parameter), [key])
            elif (indices := self._sparse.indices.get(key)) is not None:
                entries[key]["sparse_indices"] = indices.cpu()
        self._driver.write(entries)

    def fetch(self, slots: Collection[Slot]) -> dict[Slot, torch.Tensor]:
        """The current values, for reading."""
        self._collect_driver_grads(key for key, part in slots if part == "grad")
        return self.copies.fetch(slots)

    def buffer(self, key: str) -> torch.Tensor:
        """A small buffer that the driver computes with at every call."""
        self.copies.write_back([slot := Slot(key, "weight")])
        if key not in self._unchanged:
            self._unchanged[key] = on_host(self.read([slot])[slot]).cpu()
        return self._unchanged[key]

    def rebind(self, slot: Slot, value: torch.Tensor | None, *, same_tensor: bool) -> None:
        """Carry out `.data = value` or `.grad = value`. What was taken from the old one keeps its values."""
        target = target_of(value)
        if target and target[:2] == (self, slot):
            return
        if value is not None:
            self._refuse_conversion(slot.key, value)
        if target and (value := target.sparse()) is None:
            value = target.share()
        if value is not None and shown_device(self._placeholders[slot.key]):
            leave_gpu(value)
        if self._aliases.get(slot):
            sparse = self.sparse_grad(slot.key) if slot.part == "grad" else None
            self._detach_aliases(
                slot, self.fetch([slot])[slot] if sparse is None else sparse, only_detached=same_tensor
            )
        if slot.part == "grad" and (not same_tensor or (value is not None and value.is_sparse)):
            self._replace_grad(slot.key, value)
        else:
            assert value is not None
            self.copies.replace(slot, value)

    def _replace_grad(self, key: str, value: torch.Tensor | None) -> None:
        with unhandled():
            _GRAD.__set__(self.tensors[key], None)
        self._held_grads.pop(key, None)
        self._graph_grads.pop(key, None)
        if value is None:
            self._sparse.forget([key])
            self._sparse.made_dense.discard(key)
        else:
            self._sparse.keep(key, value)
        if value is not None and value.is_sparse:
            self.copies.pop(Slot(key, "grad"))
            self.copies.update(Slot(key, "grad"), value.to_dense())
            self.with_grad.add(key)
        elif value is not None:
            self._held_grads[key] = value
            self._graph_grads.update({key: value} if value.requires_grad else {})
            self.copies.replace(Slot(key, "grad"), value)
            self.with_grad.add(key)
        elif key in self.with_grad:
            self.copies.pop(Slot(key, "grad"))
            self._driver.edit(None, (), [key])
            self.with_grad.remove(key)

    def _refuse_conversion(self, key: str, value: torch.Tensor) -> None:
        like = self._placeholders[key]
        if (value.shape, value.dtype, value.device) != (like.shape, like.dtype, like.device):
            raise ConfigError(
                f"{key} is on a worker, so its `.data` or `.grad` cannot become {value.dtype} {list(value.shape)} on "
                f"{value.device}. Convert or resize the model before its first call, or after `pipe.close()`. To "
                "change its device, move the whole model."
            )

    def _detach_aliases(self, slot: Slot, value: torch.Tensor, *, only_detached: bool = False) -> None:
        aliases = self._aliases[slot]
        for number, alias in list(aliases.items()):
            target = target_of(alias)
            if target and (target.detached or not only_detached):
                become(alias, value.detach()) if value.is_sparse else make_ordinary(alias, value)
                del aliases[number]

    def make_alias(self, tensor: torch.Tensor, slot: Slot, *, detached: bool = True) -> torch.Tensor:
        """Turn a tensor into another handle of a value. It keeps its memory."""
        self._aliases[slot][id(tensor)] = make_handle(tensor, Target(self, slot, detached))
        return tensor

    def alias(self, target: Target) -> torch.Tensor:
        """A new handle of a value."""
        with unhandled():
            tensor = _DATA.__get__(like := self._placeholders[target.slot.key])
        return self.make_alias(show(tensor, shown_device(like)), target.slot, detached=target.detached)

    def grad_of(self, key: str) -> torch.Tensor | None:
        """What a parameter's `.grad` gives."""
        self._driver.refuse_after_late_error()
        self._collect_driver_grads([key])
        if key not in self.with_grad:
            return None
        held = self._grad_tensor(key)
        return self.alias(Target(self, Slot(key, "grad"))) if held is None else held

    def sparse_grad(self, key: str) -> torch.Tensor | None:
        """A gradient as a sparse tensor for reading and writing, if it is one."""
        if key not in self._driver.sparse_keys and self._sparse.indices.get(key) is None:
            return None
        return self._as_sparse(key, self.fetch([slot := Slot(key, "grad")])[slot])

    def _as_sparse(self, key: str, dense: torch.Tensor) -> torch.Tensor | None:
        if self._sparse.tensor(key) is None and (indices := self._sparse.indices.get(key)) is not None:
            self._sparse.keep(key, self._sparse.as_sparse(dense, indices))
        return self._sparse.tensor(key)

    def _grad_tensor(self, key: str) -> torch.Tensor | None:
        """The tensor or the handle that is this gradient itself, if the script holds one."""
        for alias in aliases.values() if (aliases := self._aliases.get(Slot(key, "grad"))) else ():
            if (target := target_of(alias)) and not target.detached:
                return alias
        return self._held_grads.get(key)

    def take_grads(self, keys: Collection[str]) -> dict[str, torch.Tensor]:
        """Leave these parameters without gradients, and give those that they had as ordinary tensors."""
        with self.lock:
            taken = {key: grad for key in keys if (grad := self.tensors[key].grad) is not None}
            remote = [Slot(key, "grad") for key in taken if key not in self.on_driver]
            for slot, value in self.copies.fetch(remote).items():
                self._detach_aliases(slot, value if (sparse := self._as_sparse(slot.key, value)) is None else sparse)
            for key in taken:
                self.tensors[key].grad = None
            return taken

    def give_grads(self, grads: Mapping[str, torch.Tensor]) -> None:
        """Undo `take_grads`."""
        for key, grad in grads.items():
            self.tensors[key].grad = grad

    def add_grads(self, grads: Mapping[str, torch.Tensor]) -> None:
        """Accumulate gradients that were computed here, as autograd would."""
        with self.lock:
            for key, grad in grads.items():
                with unhandled():
                    earlier, grad = _GRAD.__get__(tensor := self.tensors[key]), grad.to(tensor.device)
                    if earlier is None or torch.is_grad_enabled():
                        _GRAD.__set__(tensor, grad.clone() if earlier is None else earlier + grad)
                    else:
                        earlier.add_(grad)
            self._collect_driver_grads(grads)

    @contextmanager
    def choosing(self) -> Iterator[None]:
        """Surround a backward pass whose `inputs` have parameters. Only autograd may then add to a gradient."""
        before, self.is_choosing = self.is_choosing, True
        try:
            yield
        finally:
            self.is_choosing = before

    def forget_removed_hooks(self) -> None:
        """Bring `hooked` up to date."""
        self.hooked = {key for key in self.hooked if any(gradient_hooks(self.tensors[key]))}

    def is_referenced(self, slot: Slot) -> bool:
        """Whether the script may have a value under another name."""
        return slot in self.copies or bool(self._aliases.get(slot))

    def edit_grad(self, edit: str, arguments: tuple[Any, ...], key: str) -> None:
        """Apply an in-place method to a gradient, wherever its true value is."""
        self._collect_driver_grads([key])
        self._norms.clear()
        if (slot := Slot(key, "grad")) in self.copies and (sparse := self.sparse_grad(key)) is not None:
            GRADIENT_EDITS[edit](sparse, *arguments)
        elif slot in self.copies:
            self.copies.update(slot, GRADIENT_EDITS[edit](self.copies.fetch([slot])[slot], *arguments))
        else:
            self.edit_remote_grads(edit, arguments, [key])

    def with_remote_grads(self, parameters: list[torch.Tensor]) -> tuple[list[str], list[torch.Tensor]]:
        """The keys of those parameters whose gradients are dense ones that nothing here refers to, and the other
        parameters that may have a gradient."""
        self._driver.refuse_after_late_error()
        self._collect_driver_grads()
        keys: list[Any] = list(map(self._keys.get, map(id, parameters)))
        with_grad = self.with_grad  # Only after that wait is it known which are sparse.
        for slot in [slot for slot, aliases in self._aliases.items() if not aliases]:
            del self._aliases[slot]
        here = {None, *self.on_driver, *self.lent_keys, *self._driver.sparse_keys, *self._sparse.indices}
        here.update((key for key, part in (*self.copies, *self._aliases) if part == "grad"), self._held_grads)
        here.update(compress(keys, map(operator.not_, map(isinstance, parameters, repeat(ParameterHandle)))))
        remote = with_grad - here
        return list(filter(remote.__contains__, keys)), list(compress(parameters, map(here.__contains__, keys)))

    def edit_remote_grads(self, edit: str, arguments: tuple[Any, ...], keys: list[str]) -> None:
        """Apply an in-place method to gradients that have no copy here. No key may come twice."""
        self._norms.clear()
        self._sparse.forget(keys)
        self._driver.edit(edit, arguments, keys)

    def drop_grads(self, keys: list[str]) -> None:
        """Set gradients that `with_remote_grads` has given to None."""
        with uninterrupted():
            self._sparse.made_dense.difference_update(keys)
            self._driver.edit(None, (), keys)
            self.with_grad.difference_update(keys)

    def grad_norm(self, key: str, order: float) -> float:
        """A gradient's norm. Whoever asks for one is about to ask for all, so all are fetched together."""
        self._collect_driver_grads([key])
        if (slot := Slot(key, "grad")) in self.copies:
            return torch.linalg.vector_norm(self.copies.fetch([slot])[slot], order).item()
        return self.grad_norms([key], order)[0]

    def grad_norms(self, keys: list[str], order: float) -> list[float]:
        """The norms of gradients that have no copy here."""
        if not all(map(self._norms.get(order, {}).__contains__, keys)):
            copied = (key for key, part in self.copies if part == "grad")
            self._norms[order] = self._driver.norms(order, list(self.with_grad.difference(self.on_driver, copied)))
        return list(map(self._norms[order].__getitem__, keys))
