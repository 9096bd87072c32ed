"""What a Python process that a launched command has started does until it uses torch. It imports no torch itself."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

from planner import patches
from planner.launch.process_tree import ProcessTree

_POOLS = ("from multiprocessing.", "popen_loky", "compile_worker")
"""Words in the command lines of the processes of data loaders and pools."""
_GENERATORS = {"random": ("getstate", "setstate"), "numpy.random": ("get_state", "set_state")}


class _Child:
    """This process, if a launched command has started it."""

    tree: ProcessTree | None = None
    patches = ExitStack()
    seeded: ClassVar[set[str]] = set()
    """The modules whose global generator the script has seeded."""


def is_pooled() -> bool:
    """Whether this process is one of a data loader or of a pool. It is left alone unless it trains."""
    return _Child.tree is not None and any(word in given for given in sys.orig_argv[1:6] for word in _POOLS)


def tree() -> ProcessTree | None:
    """The launched command that this process is a child of."""
    return _Child.tree


def join(description: dict[str, Any], follow: Callable[[], None]) -> Callable[[], object]:
    """Become part of a launched command. Gives what to call once torch is imported; that will `follow` the script."""
    _Child.tree = joined = ProcessTree(description)
    _Child.patches.enter_context(joined.including_children())
    if description["package"] not in sys.path:  # Local workers are given this path.
        sys.path.append(description["package"])
    begin = _keeping_own_seeds()(follow)
    if is_pooled():
        return lambda: _Child.patches.enter_context(_at_the_first_optimizer(begin))
    for name in _GENERATORS:
        _Child.patches.enter_context(patches.after_import(name, _note_seeding, "launch"))
    return begin


def leave() -> None:
    """Have this process be no part of the command that has started it, since it launches one itself."""
    _Child.tree = None
    _Child.patches.close()


def _at_the_first_optimizer(follow: Callable[[], None]) -> ExitStack:
    def begin(plain: Any, *args: Any, **kwargs: Any) -> Any:
        pools = sys.modules.get("multiprocessing")
        if pools and pools.parent_process():  # Before that, the process only imports the script again.
            waiting.close()
            follow()
        return plain(*args, **kwargs)

    owner, reason = sys.modules["torch"].optim.Optimizer, "A process of a pool is launched only if it trains."
    waiting = patches.together(patches.wrap(owner, name, begin, "launch", reason) for name in ("__init__", "zero_grad"))
    return waiting


def _note_seeding(module: Any) -> Iterator[patches.Patch]:
    def seed(plain: Any, *args: Any, **kwargs: Any) -> Any:
        _Child.seeded.add(module.__name__)
        return plain(*args, **kwargs)

    for name in ("seed", _GENERATORS[module.__name__][1]):
        yield patches.wrap(module, name, seed, "launch", "A seed from before torch's import must stay.")


@contextmanager
def _keeping_own_seeds() -> Iterator[None]:
    """Surround what seeds the global generators, or draws from them. Those that the script has seeded stay as is."""
    own = [
        (importlib.import_module(name), *_GENERATORS[name])
        for name in _GENERATORS
        if name in _Child.seeded or is_pooled()
    ]
    states, torch = [getattr(module, get)() for module, get, _ in own], sys.modules["torch"]
    seed, state = torch.initial_seed(), torch.get_rng_state()
    yield
    for (module, _, put), earlier in zip(own, states, strict=True):
        getattr(module, put)(earlier)
    if is_pooled():
        torch.manual_seed(seed)
        torch.set_rng_state(state)
