"""The user's `model.py`, which tells the commands what to train."""

from __future__ import annotations

import os
import random
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from planner.capture.losses import loss_in
from planner.driver.randomness import drawing_from, random_state, set_random_state
from planner.errors import ConfigError, PlannerError

_PACKAGE = Path(__file__).resolve().parents[2]
_END = object()


@dataclass(frozen=True)
class Script:
    """A loaded `model.py`. An exception in its code becomes a `ConfigError` that shows the user's own lines."""

    path: Path
    module: ModuleType
    random_state: dict[str, Any]
    """Torch's state after the import. Model and data both start from it, so runs repeat and a user's seed counts."""

    @property
    def name(self) -> str:
        return (self.path.stem == "model" and self.path.parent.name) or self.path.stem

    @property
    def loss_fn(self) -> Callable[[Any, Any], torch.Tensor] | None:
        return getattr(self.module, "loss_fn", None)

    def build_model(self) -> torch.nn.Module:
        """The user's model, from the same random state each time."""
        set_random_state(self.random_state)
        return self._call("build_model", torch.nn.Module, "a torch.nn.Module")

    def build_optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        """The user's optimizer, or else AdamW."""
        if hasattr(self.module, "build_optimizer"):
            return self._call("build_optimizer", torch.optim.Optimizer, "a torch.optim.Optimizer", model)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if not trainable:
            raise ConfigError(f"The model of {self.path} has nothing to train. Let a parameter require gradients.")
        return torch.optim.AdamW(trainable)

    def example_batch(self) -> Any:
        """The batch that is profiled."""
        with drawing_from(self.random_state):
            wanted = "a tensor, a tuple of arguments or a dict of keyword arguments"
            return self._call("example_batch", torch.Tensor | tuple | list | Mapping, wanted)

    def batches(self, *, repeat: bool = False) -> Iterator[Any] | None:
        """The user's data, or None if there is none. With `repeat`, it starts again whenever it ends."""
        return self._isolated(self._epochs(repeat)) if hasattr(self.module, "batches") else None

    def split(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """The model's positional and keyword arguments, and the target for `loss_fn`."""
        if self.loss_fn is not None:
            if not isinstance(batch, tuple | list) or len(batch) < 2:
                raise ConfigError(
                    f"{self.path} defines loss_fn, so a batch must be a tuple of the model's arguments and then the "
                    "target. Return `inputs, target`, or remove loss_fn and let the model return its loss."
                )
            return tuple(batch[:-1]), {}, batch[-1]
        if isinstance(batch, Mapping):
            return (), dict(batch), None
        return tuple(batch) if isinstance(batch, tuple | list) else (batch,), {}, None

    def loss(self, model: torch.nn.Module, batch: Any) -> torch.Tensor:
        """Call the model on a batch."""
        args, kwargs, target = self.split(batch)
        with user_errors(self.path, always=False):
            loss = model(*args, **kwargs)
        if self.loss_fn is not None:
            with user_errors(self.path):
                loss = self.loss_fn(loss, target)
        else:
            loss = loss_in(loss, first_of_tuple=True)
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            return loss
        if self.loss_fn is not None:
            raise ConfigError(f"loss_fn in {self.path} did not return a scalar tensor. End it with .mean() or .sum().")
        raise ConfigError(
            f"The model of {self.path} returns no loss. Define loss_fn(output, target) and end each batch with the "
            "target, or give the model its labels so that it returns a scalar or an output with `loss`."
        )

    def _call(self, function: str, expected: Any, wanted: str, *args: Any) -> Any:
        with user_errors(self.path):
            result = getattr(self.module, function)(*args)
        if not isinstance(result, expected):
            found = "nothing" if result is None else f"a {type(result).__name__}"
            raise ConfigError(f"{function}() in {self.path} returned {found}. Let it return {wanted}.")
        return result

    def _epochs(self, repeat: bool) -> Iterator[Any]:
        while True:
            count = 0
            for batch in self._call("batches", Iterable, "an iterable of batches, such as a DataLoader"):
                count += 1
                yield batch
            if not count:
                raise ConfigError(f"batches() in {self.path} gave no batch. Let each call of it give the data afresh.")
            if not repeat:
                return

    def _isolated(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Draw data from random streams that training never moves, so that skipping ahead finds the same batches."""
        state = self.random_state
        while True:
            with drawing_from(state), user_errors(self.path):
                batch = next(batches, _END)
                state = random_state()
            if batch is _END:
                return
            yield batch


def load_script(path: str | os.PathLike[str]) -> Script:
    """Import a `model.py`. Its folder joins `sys.path`, so that it can import its neighbours."""
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise ConfigError(f"There is no file {path}. Check the name, or write a first one with `planner init`.")
    if file.suffix.lower() == ".json":
        raise ConfigError(f"{path} is given where a model.py is needed. Check the order of the arguments.")
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    # Dataclasses and a DataLoader's processes look the module up by name; a library must not lose its own to it.
    taken = file.stem in sys.modules and not hasattr(sys.modules[file.stem], "example_batch")
    module = ModuleType(f"{file.stem}_script" if taken else file.stem)
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    with user_errors(file):
        exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), module.__dict__)
    for name in ("build_model", "example_batch"):
        if not callable(getattr(module, name, None)):
            raise ConfigError(f"{path} defines no function {name}(). Add it; `planner init` writes an example.")
    return Script(file, module, random_state())


@contextmanager
def user_errors(script: Path, *, always: bool = True) -> Iterator[None]:
    """Report an exception by the user's own lines. Unless `always`, one that passed through none is left alone."""
    try:
        yield
    except PlannerError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename, script)]
        if not frames and not always:
            raise
        lines = [f"{frame.filename}, line {frame.lineno}, in {frame.name}\n    {frame.line}" for frame in frames[-4:]]
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, SyntaxError) and error.filename:
            lines.append(f"{error.filename}, line {error.lineno}\n    {(error.text or '').strip()}")
            cause = f"{type(error).__name__}: {error.msg}"
        raise ConfigError("\n".join([f"{script.name} failed. {cause}", *lines, "Fix it, then run again."])) from error


def _is_users(filename: str, script: Path) -> bool:
    file = Path(filename)
    installed = file.is_relative_to(_PACKAGE) or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    python = file.is_relative_to(Path(os.__file__).parent)
    return file == script or (file.is_relative_to(script.parent) and not installed and not python)
