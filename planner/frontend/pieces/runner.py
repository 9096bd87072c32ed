"""What the pieces of one job share, and what is done once around each call of the script's that has any."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from planner.capture import tree
from planner.cost.correction import predicted_anew
from planner.errors import CaptureError
from planner.frontend.job import JobState
from planner.frontend.moves import apply_on_gpu
from planner.frontend.pieces.calling import PieceCaller
from planner.frontend.pieces.futures import PieceFutures
from planner.frontend.pieces.graph import PieceGraph
from planner.frontend.pieces.planning import PiecePlanner
from planner.frontend.planning import Planner
from planner.frontend.saving import Saver
from planner.program.torch_internals import in_backward, intercepted_functions, leaves
from planner.report import graph_breaks

_SMALL_OUTPUTS_BYTES = 2**20


class Pieces:
    """Runs modules as pieces."""

    def __init__(self, job: JobState, planner: Planner, saver: Saver, on_the_driver: Collection[nn.Module]) -> None:
        """`on_the_driver` are the modules whose Python runs in the script's process."""
        self.job, self.whole_planner, self.saver = job, planner, saver
        self.planner = PiecePlanner(job, planner, on_the_driver)
        self.futures = PieceFutures(job, self.planner.room_bytes)
        self.callers: dict[nn.Module, PieceCaller] = {}
        self.donors: dict[type, list[PieceGraph]] = {}
        """For each class, the captures that were traced and not shared."""
        self.counters: set[tree.Counter] = set()
        self.earlier_snapshot: object = None
        """The snapshot from before the script's call."""
        self.inside = False
        """Whether a call of the script's is under way."""
        self.cause: CaptureError | str | None = None
        """Why that runs in pieces, until the user has been told."""
        self._began = self._trains = False

    def caller(self, module: nn.Module) -> PieceCaller:
        """The caller of a module."""
        if module not in self.callers:
            self.callers[module] = PieceCaller(self, module)
        return self.callers[module]

    def around(self, run: Callable[[], Any], arguments: Any) -> Any:
        """Make a call of the script's, in which modules may run as pieces. It raises their errors too."""
        if self.inside:
            return run()
        driver = self.job.driver
        first = next((leaf for leaf in leaves(arguments) if torch.is_tensor(leaf) and leaf.dim()), None)
        self.planner.call_begins(None if first is None else first.shape[0])
        self.inside, self._began, self._trains, self.earlier_snapshot = True, False, False, driver.last_snapshot
        try:
            # The script's own Functions, such as those around a backward hook, must find the devices that it sees.
            with intercepted_functions(apply_on_gpu) if torch.cuda.is_initialized() else nullcontext():
                output = run()
        except Exception:
            if self._began and driver.failure is None:
                driver.pieces.wait()  # An earlier piece's error is the one that plain PyTorch raises.
            raise
        finally:
            self.inside = False
        if self._began:
            with torch.inference_mode(False), driver.witness.own_reads():
                self._end(output)
        self._tell()
        return output

    def piece_begins(self, guarded: PieceGraph) -> None:
        """Do what is due before a piece runs."""
        job, updates = self.job, guarded.whole.updates
        trains = guarded.differentiable and (self.whole_planner.trains or job.model.training) and not in_backward()
        if not self._began:
            job.tape.play()
            if not in_backward():
                self.futures.make_room(self.planner.planned_bytes())
                job.driver.pieces_begin()
        if trains and not (self._trains or self.planner.provisional):
            self.whole_planner.look_for_devices()
        if updates or (trains and not self._trains):
            job.checkpointer.call_begins(trains=guarded.differentiable, updates=updates)
        self._began, self._trains = True, self._trains or trains

    def _end(self, output: Any) -> None:
        if not in_backward():
            self.job.driver.pieces_end(trains=self._trains)
            self.futures.fetch(leaves(output), _SMALL_OUTPUTS_BYTES if torch.is_grad_enabled() else math.inf)
        self.planner.call_ends()

    def backward_begins(self) -> None:
        """Do what is due before a piece's backward."""
        with self.job.driver.witness.own_reads():
            self.planner.backward_begins()

    def settle(self) -> None:
        """At the end of a backward pass, raise its errors and add its gradients."""
        with self.job.driver.lock:
            self.job.driver.pieces.settle()

    def _tell(self) -> None:
        cause, self.cause, plan = self.cause, None, self.job.driver.plan
        if cause is None or str(cause) in self.job.last_resort.told:
            return
        self.job.last_resort.told.add(str(cause))
        if plan is None or not self._began:
            return self.job.tell(graph_breaks.without_pieces(cause))
        # Whole, a micro-batch's backward need not wait for the other forwards, and only a loss comes back.
        layers = tuple(layer.model_copy(update={"result_bytes_per_sample": 0}) for layer in plan.profile.layers)
        modes = ("inference",) * 2 if plan.profile.mode == "inference" else ("outputs", "loss")
        profiles = (
            plan.profile.model_copy(update={"mode": modes[0]}),
            plan.profile.model_copy(update={"mode": modes[1], "layers": layers}),
        )
        step_s, whole_s = (predicted_anew(plan, profile).predicted.step_s for profile in profiles)
        return self.job.tell(graph_breaks.in_pieces(cause, self.planner.count, step_s, min(whole_s, step_s)))
