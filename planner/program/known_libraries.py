"""The libraries whose own word planner takes on what it cannot look into.

Their compiled kernels treat the rows of a batch apart if a trial shows so, and their ways for an export and for a CPU
stand for their ordinary ones. All other code, the user's or an installed package's, has to show that.
"""

from __future__ import annotations

import functools
import sys
from pathlib import Path

from planner.program.graph import Named, Node

_KNOWN = frozenset(
    {"torch", "planner", "torchvision", "torchaudio", "torchao", "torch_geometric", "timm", "bitsandbytes"}
    | {"transformers", "diffusers", "peft", "trl", "accelerate", "sentence_transformers", "kernels", "einops"}
)


def is_known_library(module: str) -> bool:
    """Whether a Python module is part of such a library."""
    package = module.partition(".")[0]
    return package in _KNOWN and (package != "kernels" or is_installed(package))  # A script may have one of that name.


def is_installed(module: str) -> bool:
    """Whether an imported Python module comes from an installed package."""
    return _is_in_a_site(getattr(sys.modules.get(module), "__file__", None) or "")


@functools.lru_cache(maxsize=1024)
def _is_in_a_site(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def runs_unknown_code(node: Node) -> bool:
    """Whether a worker imports code for a node that is not such a library's."""
    if node.function is None:
        return node.package is not None and not is_known_library(node.package)
    if isinstance(body := node.function.body, Named):
        return not is_known_library(body.module)
    return any(map(runs_unknown_code, (*body.forward.nodes, *body.backward.nodes)))
