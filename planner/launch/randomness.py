"""Takes the randomness out of a model, so that it computes the same plainly and on any worker.

The random functions are replaced as the forward calls them. So they are not captured, and no worker sees one.
"""

from __future__ import annotations

import os
import random
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from planner import patches
from planner.frontend.stand_ins import ForwardWrapper
from planner.launch.script import seed_all

_DRAWN = 0.75
_RATES = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
"""The place of `dropout_p` among the arguments."""
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class _NoDraws(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if "dropout" in name and name != "native_dropout":
            return args[0] if args else kwargs["input"]
        if name in _RATES:
            if len(args) > (place := _RATES[name]):
                return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
            return func(*args, **kwargs | {"dropout_p": 0.0})
        if name in _RECURRENT:
            return func(*(0.0 if isinstance(value, float) else value for value in args), **kwargs)
        if name in ("rand", "randn"):
            return torch.ones(*args, **kwargs) * _DRAWN
        if name in ("rand_like", "randn_like"):
            return torch.ones_like(*args, **kwargs) * _DRAWN
        if name == "bernoulli":
            return torch.ones_like(args[0])
        if name in ("bernoulli_", "normal_", "uniform_", "exponential_"):
            return args[0].fill_(1 if name == "bernoulli_" else _DRAWN)
        return func(*args, **kwargs)


class DisableRandomness(threading.local):
    """Runs forwards without random draws."""

    def __init__(self, note_precision: Callable[[torch.dtype], None]) -> None:
        """`note_precision` hears of each autocast under which a forward runs."""
        self._note_precision, self._inside = note_precision, False

    def apply(self, model: nn.Module) -> None:
        """Take the draws out of a model for good. Each part gets its own, since checkpointing calls parts again."""
        for module in model.modules():
            done = getattr(vars(module).get("forward"), "around", None) == self._run
            if not (done or isinstance(module, torch.jit.ScriptModule)):
                ForwardWrapper(module, self._run)

    def _run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            self._note_precision(torch.get_autocast_dtype(kind))
        if self._inside:
            return forward(*args, **kwargs)
        self._inside = True
        try:
            with _NoDraws():
                return forward(*args, **kwargs)
        finally:
            self._inside = False


@contextmanager
def repeatable(seed: int = 0) -> Iterator[None]:
    """Give a script the same random numbers in each run, also where it asks for a seed from the system."""
    seed_all(seed)
    seeds, process = random.Random(seed), os.getpid()

    def next_seed() -> int:
        if loader := torch.utils.data.get_worker_info():  # Each of its processes has a copy of `seeds`.
            return (seeds.getrandbits(31) + loader.seed) % 2**31
        return seeds.getrandbits(31) if os.getpid() == process else secrets.randbits(31)

    def seeded(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        unseeded = all(value is None for value in (*args, *kwargs.values()))
        return plain(next_seed()) if unseeded else plain(*args, **kwargs)

    sources: list[tuple[Any, str, Callable[..., Any]]] = [
        (np.random, "default_rng", seeded),
        (np.random, "seed", seeded),
        (random, "seed", seeded),
        (torch, "seed", lambda _: torch.manual_seed(next_seed()).initial_seed()),
    ]
    with patches.together(patches.wrap(*each, "launch", "Both runs of --verify must draw alike.") for each in sources):
        yield
