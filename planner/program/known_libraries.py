"""The libraries whose own word planner takes on what it cannot look into.

Their kernels and Functions treat the rows of a batch apart unless a trial shows otherwise, their ways for an export and
for a CPU stand for their ordinary ones, and their private flags only tell what a machine has. All other code, the
user's or an installed package's, has to show that.
"""

from __future__ import annotations

from planner.program.graph import Named, Node

_KNOWN = frozenset(
    {"torch", "planner", "torchvision", "torchaudio", "torchao", "torch_geometric", "timm", "bitsandbytes"}
    | {"transformers", "diffusers", "peft", "trl", "accelerate", "sentence_transformers", "kernels"}
)


def is_known_library(module: str) -> bool:
    """Whether a Python module is part of such a library."""
    return module.partition(".")[0] in _KNOWN


def runs_unknown_code(node: Node) -> bool:
    """Whether a worker imports code for a node that is not such a library's."""
    if node.function is None:
        return node.package is not None and not is_known_library(node.package)
    if isinstance(body := node.function.body, Named):
        return not is_known_library(body.module)
    return any(map(runs_unknown_code, (*body.forward.nodes, *body.backward.nodes)))
