"""Reading and atomic writing of the JSON documents that users keep."""

from __future__ import annotations

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from planner.errors import ConfigError
from planner.spec.jsonc import JsonFile
from planner.spec.mistakes import explain

D = TypeVar("D", bound="Document")


class Record(BaseModel):
    """Frozen data that refuses unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, populate_by_name=True)


class Document(Record):
    """A record that is also a file. While a file is read, its path is the context of the validators."""

    max_file_bytes: ClassVar[int] = 128 * 2**20

    @classmethod
    def load(cls: type[D], source: str | os.PathLike[str] | Mapping[str, Any] | D) -> D:
        """Read a path or a dict; an instance is returned as it is. Any fault raises `ConfigError`."""
        if isinstance(source, cls):
            return source
        noun = cls._noun()
        if isinstance(source, Mapping):
            file, data, label = None, source, f"The {noun}"
        elif isinstance(source, (str, os.PathLike)):
            file = JsonFile.read(Path(os.path.expanduser(source)), cls.max_file_bytes)
            data, label = file.parse(), str(file.path)
        else:
            raise ConfigError(f"A {type(source).__name__} is not a {noun}. Pass a path, a dict or a {cls.__name__}.")
        if isinstance(data, Mapping):
            cls._check_header(data, label)
            data = {key: value for key, value in data.items() if key != "$schema"}
        try:
            return cls.model_validate(data, context=file and file.path)
        except ValidationError as error:
            raise ConfigError(explain(error, cls, file)) from None

    @classmethod
    def _noun(cls) -> str:
        field = cls.model_fields.get("format")
        return field.default.partition("-")[2] if field else cls.__name__.lower()

    @classmethod
    def _check_header(cls, data: Mapping[str, Any], label: str) -> None:
        """Another kind of file, or a newer one, would fail on many keys, none of them the cause."""
        noun, claimed = cls._noun(), data.get("format")
        if claimed is None and "devices" in data and "layers" not in data:
            claimed = "planner-cluster"
        if isinstance(claimed, str) and claimed.startswith("planner-") and claimed != f"planner-{noun}":
            found = claimed.partition("-")[2][:40]
            raise ConfigError(f"{label} holds a {found}, where a {noun} is needed. Check the order of the arguments.")
        known = cls.model_fields["version"].default if "version" in cls.model_fields else 1
        version = data.get("version")
        if isinstance(version, (int, float)) and version > known:
            raise ConfigError(
                f"{label} is of version {version}, and this planner reads up to version {known}. "
                "Upgrade the planner, or make the file again with this one."
            )

    def to_json(self) -> str:
        """The text of the file, without the fields that are None."""
        return self.model_dump_json(indent=1, exclude_none=True, by_alias=True) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file, whole or not at all."""
        write_text(path, self.to_json())


@contextmanager
def replacing(path: str | os.PathLike[str], *, durable: bool = True, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only once it is whole, and if `durable`, on the disk.

    A `private` file is for this user alone. Any other keeps the mode of the one that it replaces.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ConfigError(f"Cannot write {path}: it is a folder or a device. Give the name of a file.")
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        keeps_mode = not private and target.exists()
        if private or keeps_mode:
            scratch.touch(mode=0o600)
        yield scratch
        if durable:
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        if keeps_mode:
            with suppress(OSError):  # It has gone meanwhile, or the file system has no modes.
                shutil.copymode(target, scratch)
        os.replace(scratch, target)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from None
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write UTF-8 text to a file, whole or not at all."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def check_folders(*folders: Path | None) -> None:
    """Find out now, not after the training, whether these can be written."""
    for folder in filter(None, folders):
        if folder.is_file():
            raise ConfigError(f"{folder} is a file. Name a folder, which need not exist yet.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise ConfigError(f"Cannot write to {folder}: {error.strerror}. Choose another path.") from None
