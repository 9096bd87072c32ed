"""Runs on the host the code that a script wrote for its GPU, whose memory belongs to a worker."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from planner import patches
from planner.capture.source import LIBRARIES
from planner.program.known_libraries import is_known_library
from planner.program.nested import map_tensors
from planner.program.torch_internals import custom_functions_cast_on_the_cpu, fakes_report, is_fake, leaves, untraced

_CUDA_CASTS_TO_FLOAT32 = frozenset(
    {"acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2", "logsumexp"}
    | {"pow", "square", "rsqrt", "reciprocal", "softplus", "softmax", "log_softmax", "softmin", "cosine_similarity"}
    | {"sum", "cumsum", "cumprod", "norm", "normalize", "renorm", "dist", "pdist", "layer_norm", "group_norm"}
    | {"rms_norm", "linalg_norm", "linalg_vector_norm", "interpolate"}
    | {"__pow__", "__rpow__", "__rdiv__", "__rtruediv__"}
)
"""The functions that CUDA's autocast runs in float32, and the CPU's leaves in half precision."""
_HALF = (torch.float16, torch.bfloat16)
_MACHINERY = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
_SEES_THE_HOST: ContextVar[tuple[str, ...] | None] = ContextVar("sees_the_host", default=None)
"""While the host stands for a GPU, the folders of the code that is told the truth."""
_BELOW_A_LIBRARY = ("torch", "planner", "triton", *sys.stdlib_module_names)
_BEFORE = "_planner_cuda_before"


def cast_as_on_cuda(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments of a function that runs under the CPU's autocast, with the casts that only CUDA's would make."""
    if name not in _CUDA_CASTS_TO_FLOAT32 or not torch.is_autocast_enabled("cpu"):
        return args, kwargs
    if kwargs.get("out") is not None or any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        return args, kwargs
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype in _HALF else tensor, (args, kwargs))


def named_gpu(device: Any) -> torch.device | None:
    """The GPU that a `device` argument names, with its index. None for any other value."""
    if isinstance(device, bool) or not isinstance(device, (int, str, torch.device)):
        return None
    found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if found.type != "cuda":
        return None
    return torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)


def accessor_of(func: Any) -> str:
    """The property that a function given to `__torch_function__` reads or writes, if it is such a one."""
    return getattr(func.__self__, "__name__", "") if getattr(func, "__name__", "") in ("__get__", "__set__") else ""


def answers_of(gpu: torch.device) -> dict[str, Any]:
    """What a tensor on a GPU says of its place, by the name of the property or the method."""
    return {"device": gpu, "is_cuda": True, "is_cpu": False, "get_device": gpu.index}


def _caller_sees_the_gpu() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    caller = next(frame for frame in frames if not frame.f_code.co_name.strip("_").endswith("torch_function"))
    return _sees_the_gpu(caller)


def _sees_the_gpu(frame: FrameType) -> bool:
    return (folders := _SEES_THE_HOST.get()) is not None and not frame.f_code.co_filename.startswith(folders)


def stands_for_a_gpu() -> bool:
    """Whether the script has the model that is being captured on a GPU, and this thread runs it on the host."""
    return _SEES_THE_HOST.get() is not None


@contextmanager
def _told_the_truth(folders: tuple[str, ...] | None) -> Iterator[None]:
    token = _SEES_THE_HOST.set(folders)
    try:
        yield
    finally:
        _SEES_THE_HOST.reset(token)


def libraries_see_the_gpu() -> AbstractContextManager[None]:
    """A context in which installed libraries, like the user's own code, are told that their tensors are on the GPU."""
    return _told_the_truth(_MACHINERY)


class NeedsTheGpu(Exception):
    """Only the GPU itself can show what a library computes there."""


def refuse_unknown_kernel(error: Exception) -> None:
    """Raise if a library's way for a GPU has failed on the host, unless its portable code is known to stand for it."""
    library = None  # The first that the innermost module has called, and which has chosen the kernel.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = str(frame.f_globals.get("__name__"))
        if module == torch.nn.Module.__module__:
            library = None
        elif frame.f_code.co_filename.startswith(LIBRARIES) and module.partition(".")[0] not in _BELOW_A_LIBRARY:
            library = library or module
    if not (library and is_known_library(library)):
        raise NeedsTheGpu(f"The model's code for a GPU cannot run on the host: {error}")


class _GpuAsHost(TorchFunctionMode):
    """Makes on the host what the code asks for on a GPU, and reads tensors that are on one through copies."""

    def __init__(self, gpu: torch.device | None) -> None:
        """The user's own code is told that its tensors are on `gpu`. A library takes its portable way, for a CPU."""
        super().__init__()
        self._answers = answers_of(gpu) if gpu else {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (asked := accessor_of(func) or name) in self._answers and _caller_sees_the_gpu():
            return self._answers[asked]
        if name == "data_ptr" and _SEES_THE_HOST.get() == _MACHINERY and _caller_sees_the_gpu():
            raise RuntimeError("A kernel for a GPU cannot be given the host's memory.")
        if name in ("__get__", "__set__"):
            return func(*args, **kwargs)
        if any(map(_is_on_a_gpu, leaves((args, kwargs)))):
            args, kwargs = map_tensors(_copy_on_the_host, (args, kwargs))
        if name == "cuda":
            return args[0]
        if name == "to" and len(args) > 1 and named_gpu(args[1]):
            args = (args[0], "cpu", *args[2:])
        if named_gpu(kwargs.get("device")):
            kwargs = kwargs | {"device": "cpu"}
        args, kwargs = cast_as_on_cuda(name, args, kwargs)
        return func(*args, **kwargs)


def _is_on_a_gpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not is_fake(value) and value.is_cuda


def _copy_on_the_host(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_on_a_gpu(tensor):
        return tensor
    with untraced():
        return tensor.cpu()


@contextmanager
def gpu_as_host(gpu: torch.device | None) -> Iterator[None]:
    """A context in which `cuda` means the host: in a function's arguments, and to autocast. `gpu` is the model's."""
    default = torch.device("cpu") if torch.get_default_device().type == "cuda" else nullcontext()
    fakes = fakes_report(lambda frame: gpu if _sees_the_gpu(frame) else None)
    truth = _told_the_truth((*LIBRARIES, *_MACHINERY) if gpu else None)
    with truth, _one_autocast(), custom_functions_cast_on_the_cpu(), default, fakes, _GpuAsHost(gpu):
        yield


def _one_autocast() -> AbstractContextManager[Any]:
    """A context in which a region for either device sets the CPU's autocast, which acts, and CUDA's, which is asked."""
    reason = "A capture on the host follows the script's regions for its GPU."

    def on_the_cpu(region: torch.autocast) -> AbstractContextManager[Any]:
        return patches.replace(region, "device", "cpu" if region.device == "cuda" else region.device, "thread", reason)

    def set_cudas(enabled: bool, dtype: torch.dtype) -> None:
        torch.set_autocast_enabled("cuda", enabled)
        torch.set_autocast_dtype("cuda", dtype)

    def __enter__(enter: Any, region: torch.autocast) -> torch.autocast:
        vars(region)[_BEFORE] = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        with on_the_cpu(region):
            enter(region)
        set_cudas(torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"))
        return region

    def __exit__(leave: Any, region: torch.autocast, *error: Any) -> Any:
        if _BEFORE not in vars(region):  # It was entered before this context.
            return leave(region, *error)
        set_cudas(*vars(region)[_BEFORE])
        with on_the_cpu(region):
            return leave(region, *error)

    return patches.together(
        patches.wrap(torch.autocast, f.__name__, f, "thread", reason) for f in (__enter__, __exit__)
    )
