"""Compiles regions. A compiled one runs only on inputs of a layout for which it gave what the interpreter does."""

from __future__ import annotations

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from planner.compat import zip_strict
from planner.program.compare import first_difference, probe_gradients
from planner.program.graph import Graph, decode_argument
from planner.program.interpret import Interpreter
from planner.program.operators import resolve
from planner.protocol.errors import Aborted
from planner.protocol.timeouts import start_thread
from planner.worker.compiling.regions import Region

LEAST_ELEMENTS = 2**12
"""On smaller tensors, the call of a compiled function costs more than fusing saves."""
_PATIENCE_S = 600.0
"""The time to compile one region. After that, a worker that only waits for its compiler counts as stuck."""
_BEAT_S = 0.05
_MOST_LAYOUTS = 4096
_MOST_MISSES = 32
_OPTIONS: dict[str, str | int | bool] = {
    # Or a model that rounds on purpose, by a cast there and back, would not.
    "emulate_precision_casts": True,
    # The cache of graphs and the pool of processes both unpickle. Built kernels are cached all the same.
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "compile_threads": 1,
}


class Compiler:
    """The compiled regions of one job on one device. Equal regions are compiled once, for profile and stages alike."""

    def __init__(self, device: torch.device, tick: Callable[[], None], tell: Callable[[str], None]) -> None:
        """`tick` is called while a region compiles, and `tell` with the first reason why one does not."""
        self.device, self._tick, self._tell = device, tick, tell
        self._regions: dict[str, _CompiledRegion] = {}
        self.fell_back = False

    def operator(self, region: Region) -> Callable[..., Tensor]:
        """What to call with a region's inputs."""
        key = region.graph.model_dump_json()
        if key not in self._regions:
            self._regions[key] = _CompiledRegion(region, self)
        return self._regions[key]

    def fall_back(self, region: Region, reason: str) -> None:
        """Note that a region stays with the interpreter."""
        if not self.fell_back:
            self._tell(
                f"cannot compile the operators of {region.module or 'the model'}, so it runs them, and any others "
                f"that fail, uncompiled. The training is the same. The cause: {reason}"
            )
        self.fell_back = True

    @contextlib.contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Show progress during the block. A worker that waits for the C++ compiler would seem stuck."""
        done, deadline = threading.Event(), time.monotonic() + _PATIENCE_S

        def beat() -> None:
            with contextlib.suppress(Aborted):
                while not done.wait(_BEAT_S) and time.monotonic() < deadline:
                    self._tick()

        start_thread("compiling", beat)
        try:
            yield
        finally:
            done.set()


class _CompiledRegion:
    """A region as a function. It has no effects, so it can be tried, and run again if its compiled form raises."""

    def __init__(self, region: Region, compiler: Compiler) -> None:
        self._region, self._compiler, self._device = region, compiler, compiler.device
        self._interpreter = Interpreter(region.graph, compiler.device)
        self._compiled: dict[Hashable, Callable[..., Tensor] | None] = {}
        """Compiled regions, by all but sizes, since torch compiles a function only a few times. None marks a
        failure."""
        self._chosen: dict[Hashable, Callable[..., Tensor] | None] = {}
        """What runs each region at each size. None stands for the interpreter."""
        self._misses = 0

    def __call__(self, *inputs: Any) -> Tensor:
        if not _worth_compiling(inputs, self._device):
            return self._interpret(*inputs)
        layout = _kind(inputs, self._device), *(x if type(x) is int else (x.shape, x.stride()) for x in inputs)
        if layout not in self._chosen:
            if len(self._chosen) >= _MOST_LAYOUTS:
                self._chosen.clear()
            self._chosen[layout] = self._try(layout[0], inputs)
        if (compiled := self._chosen[layout]) is None:
            return self._interpret(*inputs)
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                output = compiled(*inputs)
        except Exception as error:  # torch's settings have changed, say, so the next call is tried anew.
            output = self._interpret(*inputs)
            del self._chosen[layout]
            self._misses += 1
            if self._misses >= _MOST_MISSES:
                self._compiled[layout[0]] = None
                self._compiler.fall_back(self._region, _first_line(error))
            return output
        if output.grad_fn is not None:
            output.grad_fn.register_hook(_nothing_from_nothing)
        return output

    def _interpret(self, *inputs: Any) -> Tensor:
        [output] = self._interpreter.run(dict(zip_strict(self._region.graph.inputs, inputs))).values()
        return output

    def _try(self, kind: Hashable, inputs: Sequence[Any]) -> Callable[..., Tensor] | None:
        """The compiled function, if its forward and its backward agree with the interpreter's on these inputs."""
        if kind in self._compiled and self._compiled[kind] is None:
            return None
        expected = _observe(self._interpret, inputs)
        try:
            with self._compiler.heartbeat(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compiled = self._compiled.get(kind) or _compile(self._region.graph, self._device)
                seen = _observe(compiled, inputs)
            difference = first_difference(expected, seen, _coarsest([*inputs, expected["output"]]))
            reason = difference and f"compiled, the {difference}."
        except Exception as error:
            reason = _first_line(error)
        if reason:
            self._compiler.fall_back(self._region, reason)
        self._compiled[kind] = None if reason else compiled
        return self._compiled[kind]


def _first_line(error: Exception) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


def _worth_compiling(inputs: Sequence[Any], device: torch.device) -> bool:
    tensors = [x for x in inputs if type(x) is not int]
    if not all(type(x) is Tensor and x.layout == torch.strided and x.device.type == device.type for x in tensors):
        return False
    return any(x.is_floating_point() and x.numel() >= LEAST_ELEMENTS for x in tensors)


def _kind(inputs: Sequence[Any], device: torch.device) -> Hashable:
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    types = (None if type(x) is int else (x.dtype, x.dim(), x.requires_grad) for x in inputs)
    return torch.is_grad_enabled(), autocast, *types


def _coarsest(values: Sequence[Any]) -> torch.dtype:
    dtypes = [value.dtype for value in values if torch.is_tensor(value) and value.is_floating_point()]
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def _observe(function: Callable[..., Tensor], inputs: Sequence[Any]) -> dict[str, Any]:
    """A function's output and gradients. The strides count too: a later view needs them, and dropout draws by them."""
    own = {id(x): x.detach().requires_grad_(x.requires_grad) for x in inputs if type(x) is not int}
    output = function(*(own.get(id(x), x) for x in inputs))
    leaves = {f"gradient {number}": leaf for number, leaf in enumerate(own.values())}
    strides = [stride for stride, size in zip_strict(output.stride(), output.shape) if size > 1]
    return {"output": output.detach(), "layout": strides, **probe_gradients([output], leaves)}


def _nothing_from_nothing(made: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> tuple[None, ...] | None:
    """A compiled backward that gets no gradient gives zeros, where autograd gives none."""
    return (None,) * len(made) if all(gradient is None for gradient in given) else None


def _compile(graph: Graph, device: torch.device) -> Callable[..., Tensor]:
    """torch compiles it at its first call, and again, with those sizes left free, once sizes have varied."""
    traced = torch.fx.Graph()
    values = {name: traced.placeholder(name) for name in graph.inputs}
    decode = partial(decode_argument, device=device, read=values.__getitem__)
    for node in graph.nodes:
        kwargs = {key: decode(value) for key, value in node.kwargs.items()}
        values[node.name] = traced.call_function(resolve(node), tuple(decode(node.args)), kwargs)
    traced.output(values[graph.outputs[0]])
    return torch.compile(
        torch.fx.GraphModule(torch.nn.Module(), traced).forward, fullgraph=True, options=dict(_OPTIONS)
    )
