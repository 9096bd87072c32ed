"""Has a worker with other software or hardware show that it computes each layer as the driver does."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from planner.capture.divide import lowest_precision
from planner.driver.command_queue import CommandQueue
from planner.driver.remedies import with_remedy
from planner.profiling.layers import Layers
from planner.program.batch import Batch, Values
from planner.program.compare import first_difference
from planner.protocol.errors import LACKS_MEMORY
from planner.protocol.job_messages import ProveLayer, TrialLayer
from planner.protocol.libraries import uses_unlike_version
from planner.protocol.link_messages import WorkerInfo
from planner.worker.measuring import trial


def is_foreign(info: WorkerInfo, device: torch.device) -> bool:
    """Whether a worker has another torch, version of a library or type of device than the script's model."""
    return info.torch_version != torch.__version__ or info.device_type != device.type or uses_unlike_version(info)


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
        if isinstance(theirs, str):
            return with_remedy(theirs, self._queue.session.cluster, worker)
        ours = trial.sketch(request, torch.device("cpu"))
        if isinstance(ours, str) and device.type != "cpu":  # Its operators may run only where the script has it.
            ours = trial.sketch(request, device)
        if isinstance(ours, str):
            return f"the driver cannot run it for comparison ({ours})"
        difference = first_difference(ours, theirs, precision)
        return difference and f"it computes otherwise than the driver: {difference}"
