"""Checkpoints: two safetensors files, written a piece at a time.

`model.safetensors` is the model's `state_dict`. Its metadata names the second file, which has a new name each time
and holds all the rest. Replacing the first file is therefore the one step at which a new checkpoint takes over.

A snapshot may leave frozen weights out, and name their sources. That alone makes it version 3. A launched script's also
names its history, a file that only grows.
"""

from __future__ import annotations

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import torch

from planner.driver.sources import WeightSource
from planner.errors import ConfigError
from planner.program.files import TensorFiles, TensorType, TensorWriter, from_json, to_json
from planner.program.nested import map_tensors, outline
from planner.protocol.job_messages import WeightParts
from planner.spec.files import replacing

MODEL_FILE = "model.safetensors"
_FORMAT, _VERSION = "planner-checkpoint", 3
_SUBFOLDER = "planner-checkpoint"
"""Has the checkpoint of a folder whose own `model.safetensors` is the user's."""
_STATE, _FROZEN, _HISTORY = (
    f"{kind}-{'[0-9a-f]' * 12}.{suffix}"
    for kind, suffix in (("state", "safetensors"), ("frozen", "safetensors"), ("history", "log"))
)


def _is_foreign(path: Path) -> bool:
    return path.is_file() and "planner" not in TensorFiles([path]).metadata


def has_checkpoint(folder: Path) -> bool:
    """Whether planner has written one to a folder. Raises for a file of which that cannot be told."""
    path = folder / MODEL_FILE
    return (folder / _SUBFOLDER / MODEL_FILE).is_file() or (path.is_file() and not _is_foreign(path))


def place_in(folder: Path) -> Path:
    """Where a folder's checkpoint is written, so that it replaces nothing but an earlier one."""
    try:
        beside = (folder / _SUBFOLDER / MODEL_FILE).is_file() or _is_foreign(folder / MODEL_FILE)
    except ConfigError:  # Somebody may be writing it just now.
        beside = True
    return folder / _SUBFOLDER if beside else folder


def new_history_name() -> str:
    """A name for the file of a script's history."""
    return f"history-{uuid.uuid4().hex[:12]}.log"


def write_checkpoint(
    folder: Path,
    outlines: Mapping[str, WeightParts],
    entries: Iterable[tuple[str, WeightParts]],
    names: Mapping[str, Sequence[str]],
    facts: dict[str, Any],
    *,
    durable: bool = True,
    private: bool = False,
    sources: Mapping[str, WeightSource] = {},
) -> None:
    """Write a checkpoint from a stream of entries.

    `outlines` are the `entries` without data (see `nested.outline`). `names` gives each key's names in the
    `state_dict`: several for a tied weight, none for a tensor that it leaves out. `durable` waits for the disk.
    The entries of the keys that have `sources` lack their weights.
    """
    state_file = f"state-{uuid.uuid4().hex[:12]}.safetensors"
    layouts: dict[bool, dict[str, TensorType]] = {True: {}, False: {}}
    stored: dict[str, Any] = {}
    for key, shapes in outlines.items():
        places = list(_places(key, shapes, names.get(key, ())))
        for in_model, own, tensor in places:
            layouts[in_model] |= dict.fromkeys(own, (tensor.dtype, list(tensor.shape[1:])))
        first_names = (own[0] for _, own, _ in places)
        stored[key] = to_json(shapes, lambda _, first_names=first_names: next(first_names))  # type: ignore[misc]
    named = {"sources": {key: source.model_dump() for key, source in sources.items()}, "names": names}
    contents = json.dumps({"entries": stored, "facts": to_json(facts), **(named if sources else {})})
    pointer = json.dumps({"format": _FORMAT, "version": _VERSION if sources else 2, "state": state_file})
    try:
        with (
            replacing(folder / MODEL_FILE, durable=durable, private=private) as model_scratch,
            replacing(folder / state_file, durable=durable, private=private) as state_scratch,
            TensorWriter(model_scratch, layouts[True], {"planner": pointer}) as model,
            TensorWriter(state_scratch, layouts[False], {"contents": contents}) as state,
        ):
            for key, entry in entries:
                for in_model, own, tensor in _places(key, entry, names.get(key, ())):
                    for name in own:
                        (model if in_model else state).write(name, tensor)
    finally:
        _remove_leftovers(folder)


def write_frozen(
    folder: Path, outlines: Mapping[str, torch.Tensor], weights: Iterable[tuple[str, torch.Tensor]], *, durable: bool
) -> dict[str, WeightSource]:
    """Write weights to a file of their own, which later snapshots in this folder can name."""
    name, sources = f"frozen-{uuid.uuid4().hex[:12]}.safetensors", {}
    layouts = {key: (tensor.dtype, list(tensor.shape[1:])) for key, tensor in outlines.items()}
    with replacing(folder / name, durable=durable) as scratch, TensorWriter(scratch, layouts, {}) as writer:
        for key, weight in weights:
            sources[key] = WeightSource.of(weight, name, writer.write(key, weight))
    return sources


def remove_frozen(folder: Path, in_use: Iterable[WeightSource]) -> None:
    """Remove the files of `write_frozen` that none of these sources names."""
    for path in set(folder.glob(_FROZEN)) - {folder / source.path for source in in_use}:
        path.unlink(missing_ok=True)


def make_whole(snapshot: Checkpoint) -> None:
    """Write a snapshot again with the weights that it names, so that it is a checkpoint like any other."""
    if snapshot.sources:
        outlines = {key: outline(snapshot.entry(key)) for key in snapshot.shapes}
        entries = ((key, snapshot.entry(key)) for key in outlines)
        write_checkpoint(snapshot.folder, outlines, entries, snapshot.names, snapshot.facts, private=True)
        remove_frozen(snapshot.folder, ())


def _places(key: str, entry: WeightParts, names: Sequence[str]) -> Iterator[tuple[bool, Sequence[str], torch.Tensor]]:
    """For each tensor of an entry: whether it goes in the model's file, and under which names."""
    for part, value in entry.items():
        for label, item in value.items() if part == "state" else [("", value)]:
            tensors: list[torch.Tensor] = []
            map_tensors(tensors.append, item)
            for index, tensor in enumerate(tensors):
                name = "/".join(filter(None, [part, key, str(label), str(index) if len(tensors) > 1 else ""]))
                yield (True, names, tensor) if part == "weight" and names else (False, [name], tensor)


def _pointer(folder: Path) -> tuple[str, int]:
    """The name of the state file, and the version of the format."""
    path = folder / MODEL_FILE
    if not path.is_file():
        raise ConfigError(
            f"There is no checkpoint in {folder}: it has no {MODEL_FILE}. Give a folder that `save` wrote."
        )
    try:
        pointer = json.loads(TensorFiles([path]).metadata["planner"])
        version, name = int(pointer["version"]), Path(pointer["state"]).name
    except (KeyError, ValueError, TypeError):
        raise ConfigError(f"{path} holds weights alone. Load it with `model.load_state_dict`.") from None
    if version > _VERSION:
        raise ConfigError(f"{folder} is a checkpoint of version {version}, from a newer release. Upgrade planner.")
    return name, version


def _remove_leftovers(folder: Path) -> None:
    """The previous state file, and whatever a killed writer left."""
    try:
        current, _ = _pointer(folder)
    except ConfigError:
        return
    for pattern in (_STATE, *(f".{name}.{'[0-9a-f]' * 8}.tmp" for name in (_STATE, _FROZEN, MODEL_FILE))):
        for path in folder.glob(pattern):
            if path.name != current:
                path.unlink(missing_ok=True)


def copy_checkpoint(source: Path, folder: Path) -> None:
    """Copy a checkpoint over another, which stays whole until the copy is. The copy is for this user alone."""
    target, histories = place_in(folder), [path.name for path in source.glob(_HISTORY)]
    frozen = [path.name for path in source.glob(_FROZEN) if not (target / path.name).exists()]
    try:
        for name in (*frozen, _pointer(source)[0], MODEL_FILE):
            with replacing(target / name, private=True) as scratch:
                shutil.copyfile(source / name, scratch)
                for history in histories if name == MODEL_FILE else ():
                    with (source / history).open("rb") as file:
                        extend_copy(file, target / history)
    finally:
        _remove_leftovers(target)
    remove_frozen(target, Checkpoint(source).sources.values())
    for path in target.glob(_HISTORY):
        if path.name not in histories:
            path.unlink()
    for pattern in (_STATE, _FROZEN, _HISTORY) if target != folder else ():  # The script has replaced their model.
        for path in folder.glob(pattern):
            path.unlink()


def extend_copy(source: IO[bytes], target: Path) -> None:
    """Bring the copy of a file that only grows up to date."""
    with open(os.open(target, os.O_WRONLY | os.O_CREAT, 0o600), "ab") as new:
        source.seek(new.seek(0, os.SEEK_END))
        shutil.copyfileobj(source, new)
        new.flush()
        os.fsync(new.fileno())


class Checkpoint:
    """A checkpoint on disk, whose tensors are mapped as they are asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder / _SUBFOLDER if (folder / _SUBFOLDER / MODEL_FILE).is_file() else folder
        state_file, self.version = _pointer(folder)
        self._files = TensorFiles([folder / MODEL_FILE, folder / state_file])
        try:
            contents = json.loads(self._files.metadata["contents"])
            self._entries: dict[str, Any] = contents["entries"]
            self.facts: dict[str, Any] = from_json(contents["facts"])
            self.shapes = {key: self._entry(key, self._files.shapes.__getitem__).get("weight") for key in self._entries}
            """The shape of each key's weight, or None for an optimizer's own entry."""
            self.sources = {key: WeightSource(**each) for key, each in contents.get("sources", {}).items()}
            self.names: dict[str, list[str]] = contents.get("names", {})
            self.shapes |= {key: list(source.shape) for key, source in self.sources.items()}
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise ConfigError(f"The checkpoint in {folder} is damaged ({error!r}). Use an earlier one.") from None

    def misfit(self, shapes: Mapping[str, list[int]]) -> str | None:
        """How a model whose weights have these shapes differs from the checkpoint's, if it does."""
        stored = {key: shape for key, shape in self.shapes.items() if ":" not in key or key in shapes}
        for key in sorted(stored.keys() | shapes.keys()):
            if (there := stored.get(key, "absent")) != (here := shapes.get(key, "absent")):
                return f"{key} is {there} in the checkpoint {self.folder}, and {here} here"
        return None

    def refuse_other_model(self, shapes: Mapping[str, list[int]]) -> None:
        """Raise unless the weights have these shapes."""
        if misfit := self.misfit(shapes):
            raise ConfigError(f"{misfit}. Load it into the model that it was saved from.")

    def _entry(self, key: str, tensor: Callable[[str], Any]) -> WeightParts:
        return from_json(self._entries[key], tensor)

    def entry(self, key: str) -> WeightParts:
        """All that is stored under a key."""
        named = {"weight": self.sources[key].read(key, self.folder)} if key in self.sources else {}
        return named | self.held(key)

    def held(self, key: str) -> WeightParts:
        """The same, without a weight that it only names."""
        return self._entry(key, self._files.__getitem__)
