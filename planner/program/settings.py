"""The process-wide switches of torch that change results. Workers follow the driver's."""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Iterator, Mapping
from functools import partial, reduce
from typing import Any, Callable, Tuple

import torch

_UNKNOWN = (AttributeError, AssertionError)
"""What a torch without some switch raises."""
_Switch = Tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(path: str) -> _Switch:
    *owners, name = path.split(".")
    owner = partial(reduce, getattr, owners, torch.backends)
    return partial(operator.attrgetter(path), torch.backends), lambda value: setattr(owner(), name, value)


def _attention(kernel: str) -> _Switch:
    cuda = torch.backends.cuda
    return lambda: getattr(cuda, f"{kernel}_sdp_enabled")(), lambda on: getattr(cuda, f"enable_{kernel}_sdp")(on)


_BACKENDS = (
    "cudnn.allow_tf32",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    # The finer switches come last, since the older ones above also set them.
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
)
_SWITCHES: dict[str, _Switch] = {
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    **{f"attention.{kernel}": _attention(kernel) for kernel in ("flash", "mem_efficient", "math", "cudnn")},
    **{path: _attribute(path) for path in _BACKENDS},
}


def current_settings() -> dict[str, Any]:
    """Read the switches that this torch has. It refuses to tell an old one once a finer one contradicts it."""
    settings = {}
    for name, (read, _) in _SWITCHES.items():
        try:
            settings[name] = read()
        except (*_UNKNOWN, RuntimeError):
            continue
    return settings


def apply_settings(settings: Mapping[str, Any]) -> None:
    """Set the switches that differ, as far as this torch has them."""
    if settings == current_settings():
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, (read, write) in _SWITCHES.items():
            if name not in settings:
                continue
            try:
                if read() == settings[name]:
                    continue
            except _UNKNOWN:
                continue
            except RuntimeError:
                pass
            write(settings[name])


@contextlib.contextmanager
def without_tf32(**others: Any) -> Iterator[None]:
    """Compute float32 in full within the block, and under the `others` of these settings."""
    before = current_settings()
    apply_settings({"matmul_precision": "highest", "cudnn.allow_tf32": False, **others})
    try:
        yield
    finally:
        apply_settings(before)
