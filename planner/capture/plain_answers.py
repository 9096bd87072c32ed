"""Tells code that asks whether it is being exported or compiled what it would hear in a plain run."""

from __future__ import annotations

import functools
import re
import sys
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch

from planner import patches
from planner.program import torch_internals
from planner.program.known_libraries import is_known_library

_PASSES_THE_QUESTION_ON = re.compile(r"is_\w*(compiling|exporting|tracing)")
_MAY_KNOW = re.compile(
    r"(torch|torch_geometric|bitsandbytes)(\.|$)|diffusers\.utils\."
    r"|transformers\.(utils\.|integrations\.|activations|(cache|masking|modeling\w*|pytorch)_utils)"
)
"""The modules that are told of an export. With that they make a mask that hides nothing, leave out a cache or a
message, or pick another kernel for the same function. A model's own file may do more: CSM's would read positions that
it otherwise ignores."""


@functools.lru_cache(maxsize=4096)
def _may_know(module: str, function: str) -> bool | None:
    """Whether a known library's function is told of an export. None if it asks for its caller."""
    if module == patches.__name__ or _PASSES_THE_QUESTION_ON.search(function):
        return None
    return bool(_MAY_KNOW.match(module)) or module.startswith("planner.")


def _library_asks() -> bool:
    """Whether the answer is for the own use of a module that may know."""
    frame: FrameType | None = sys._getframe(2)
    while frame and is_known_library(module := str(frame.f_globals.get("__name__"))):
        if (answer := _may_know(module, frame.f_code.co_name)) is not None:
            return answer
        frame = frame.f_back
    return False


def plain_answers() -> AbstractContextManager[Any]:
    """A context within an export in which only the helpers of known libraries hear of it."""

    def flag(_plain: Any) -> bool:
        return _library_asks()

    def is_fake(plain: Any, tensor: Any) -> bool:
        return plain(tensor) and _library_asks()

    reason = "What a forward does for an exporter's sake is not what it does in training."
    made = [torch_internals.export_denied(reason)]
    made += [patches.wrap(torch.compiler, name, flag, "thread", reason) for name in ("is_compiling", "is_exporting")]
    if hasattr(checks := sys.modules.get("transformers.utils.import_utils"), "is_fake_tensor"):
        made.append(patches.wrap(checks, "is_fake_tensor", is_fake, "thread", reason))
    return patches.together(made)
