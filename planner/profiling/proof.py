"""Has a worker with other software or hardware show that it computes each layer as the driver does."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from planner.capture.divide import lowest_precision
from planner.driver.command_queue import CommandQueue
from planner.driver.remedies import with_remedy
from planner.profiling.layers import Layers
from planner.program.accelerators import kind_of
from planner.program.batch import Batch, Values
from planner.program.compare import first_difference, least_tolerance_of
from planner.program.graph import Node
from planner.program.known_libraries import runs_unknown_code
from planner.protocol.errors import LACKS_MEMORY
from planner.protocol.job_messages import ProveLayer, TrialLayer
from planner.protocol.libraries import uses_unlike_version
from planner.protocol.link_messages import WorkerInfo
from planner.worker.measuring import trial

_CPU = torch.device("cpu")


def is_foreign(info: WorkerInfo, device: torch.device) -> bool:
    """Whether a worker has another torch, version of a library or kind of device than the script's model. So has any
    whose device is neither a CPU nor NVIDIA's."""
    alike = info.device_type == kind_of(device) and info.device_type in ("cpu", "cuda")
    return info.torch_version != torch.__version__ or not alike or uses_unlike_version(info)


def has_unknown_code(nodes: Iterable[Node]) -> bool:
    """Whether any worker must prove these nodes: it imports code for them, and has its own copy of what that reads."""
    return any(map(runs_unknown_code, nodes))


class Prover:
    """Compares workers' layers with the driver's. Identical layers are tried once on each worker."""

    def __init__(self, queue: CommandQueue) -> None:
        self._queue = queue
        self._verdicts: dict[tuple[str, str], str | None] = {}

    def faults(
        self,
        worker: str,
        layers: Layers,
        indices: Iterable[int],
        values: Values,
        symbols: dict[str, int],
        read: Callable[[str], torch.Tensor],
        device: torch.device,
    ) -> dict[int, str]:
        """The layers that `worker` gets wrong or cannot run, each with the reason."""
        info, interface = self._queue.session.workers[worker], layers.program.interface
        if not is_foreign(info, device):
            indices = [index for index in indices if has_unknown_code(layers.program.stages[index].graph.nodes)]
            if not indices:
                return {}
        # One row proves less than two, and is for a device that has no room for those.
        sizes = [rows for rows in (2, 1) if rows <= interface.rows(symbols) and interface.admits(symbols, rows)]
        batches = [
            Batch(layers.program, values, symbols, interface.split(symbols, rows))
            for rows in sizes or [interface.rows(symbols)]
        ]
        # The sketches are in fp32, whatever the model is in.
        precision = max(lowest_precision(layers.trace), torch.float32, key=lambda dtype: torch.finfo(dtype).eps)
        faults = {}
        for index in indices:
            for batch in batches:
                small = interface.with_rows(symbols, batch.parts[0])
                key, make_request = layers.trial(index, batch, small, read, train=bool(layers.trace.roots))
                if (known := (worker, key)) not in self._verdicts:
                    self._verdicts[known] = self.verdict(worker, make_request(), device, precision)
                if (verdict := self._verdicts[known]) != LACKS_MEMORY:
                    break
            if verdict is not None:
                faults[index] = verdict
        return faults

    def verdict(self, worker: str, request: TrialLayer, device: torch.device, precision: torch.dtype) -> str | None:
        """Why a worker cannot be trusted with a layer, or None."""
        theirs = self._queue.ask_one({worker: ProveLayer(request)})[worker]
        foreign = is_foreign(self._queue.session.workers[worker], device)
        if isinstance(theirs, str) and foreign:
            return with_remedy(theirs, self._queue.session.cluster, worker)
        # Unknown code may have another kernel on the script's device, and any operator may run only there.
        for place in dict.fromkeys([device, _CPU] if has_unknown_code(request.stage.graph.nodes) else [_CPU, device]):
            if not isinstance(ours := trial.sketch(request, place), str):
                break
        if isinstance(theirs, str):  # If it fails alike here, the made-up inputs are at fault.
            return None if theirs == ours != LACKS_MEMORY else with_remedy(theirs, self._queue.session.cluster, worker)
        if isinstance(ours, str):
            return f"the driver cannot run it for comparison ({ours})"
        difference = _difference(ours, theirs, precision, lambda: trial.sketch(request, place, widened=True))
        return difference and f"it computes otherwise than the driver: {difference}"


def _difference(ours: Values, theirs: Values, precision: torch.dtype, widen: Callable[[], Values | str]) -> str | None:
    """How two sketches differ by more than their layer rounds. A run in float32 shows how much that is."""
    tolerance = least_tolerance_of(precision)
    if (difference := first_difference(ours, theirs, tolerance)) is None or precision == torch.float32:
        return difference
    return difference if isinstance(widened := widen(), str) else first_difference(ours, theirs, tolerance, widened)
