"""One call of a program, as a node of the driver's autograd graph.

A call that returns a loss runs its backward at once, from a guess at the gradient that will arrive, and leaves the
result pending. If the real gradient is a multiple of the guess, `backward()` only commits. In every other case (another
output was used too, a later call took the workers, a second backward, a new fp16 loss scale) the call runs again, with
the same random draws, from the real gradient. So the guess decides the speed and never the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from planner.driver.driver import Outcome, Pieces, Work
from planner.errors import CaptureError
from planner.program.batch import Batch, Ends
from planner.program.model import Program
from planner.program.settings import current_settings
from planner.schedule.actions import Mode


class Runner(Protocol):
    def run(self, work: Work) -> Outcome: ...
    def backward(self, program: int, gradients: Pieces) -> Outcome: ...
    def commit(self, scale: float, keys: Collection[str]) -> None: ...


@dataclass
class Ledger:
    """What the calls of one pipeline share."""

    runner: Runner
    before_backward: Callable[[], None] = lambda: None
    """Brings the versions below up to date."""
    latest: object = None
    """Marks the call whose activations or pending gradients the workers have."""
    weights_version: int = 0
    buffers_version: int = 0
    """Counts writes by the loop; those of the model itself do not count."""
    loss_scale: float = 1.0


@dataclass
class Habits:
    """What the loop did with a program's outputs, and will probably do again."""

    guess_failed: bool = False


def draw_seed(program: Program) -> int:
    """A program without randomness leaves the generator alone, so that data is shuffled as it is on one device."""
    return int(torch.randint(2**62, (), device="cpu")) if program.random else 0


class Invocation:
    def __init__(
        self,
        ledger: Ledger,
        number: int,
        ends: Ends,
        batch: Batch,
        *,
        mode: Mode,
        seed: int,
        trainable: Sequence[str],
        buffers: dict[str, torch.Tensor] | None = None,
        unwanted: Collection[str] = (),
        recompute: bool = False,
        half: bool = False,
        habits: Habits | None = None,
        refit: Callable[[], tuple[Sequence[int], bool]] | None = None,
    ) -> None:
        """`buffers` are what a stateful program needs to run again. `half` says that gradients pass through fp16,
        where the size of the loss scale changes them. `refit` is for a call that was fitted for inference: it gives
        the rows of each micro-batch, and whether to recompute, should a backward come."""
        self._ledger, self._ends, self._batch, self._half, self._refit = ledger, ends, batch, half, refit
        self._habits = habits or Habits()
        program, count = ends.program, len(batch.parts)
        fed = dict.fromkeys(name for stage in program.stages for name in stage.feeds)
        self._leaves = [name for name in fed if torch.is_tensor(value := batch.values[name]) and value.requires_grad]
        self._seeds = ends.loss_seeds(batch.values) if mode == "loss" else {}
        self._seeds = {name: seed * (ledger.loss_scale if half else 1) for name, seed in self._seeds.items()}
        self._work = Work(
            program=number,
            mode=mode,
            microbatches=count,
            # Copies, since the loop may refill its tensors before the call has to run again.
            feeds={name: [_copy(batch.feed(name, index)) for index in range(count)] for name in fed},
            gradients={name: batch.share_gradient(name, seed) for name, seed in self._seeds.items()},
            wanted=[name for name in program.results if name not in unwanted],
            trainable=list(trainable),
            seed=seed,
            settings=current_settings(),
            recompute=recompute,
            repeat=False,
            buffers={},
        )
        self._mark, self._version = object(), ledger.weights_version
        self._buffers, self._buffers_version = buffers, ledger.buffers_version
        self._outcome = Outcome({})
        self._uncommitted: tuple[float, Collection[str]] | None = None

    def outputs(self) -> list[Any]:
        # Committing when this leaf gets its gradient tells `backward()` from `autograd.grad`, which must leave none.
        trains = bool(self._work["trainable"]) and torch.is_grad_enabled()
        anchor = torch.zeros((), device=self._ends.device, requires_grad=trains)
        if anchor.requires_grad:
            anchor.register_post_accumulate_grad_hook(lambda _: self._commit())
        results = _Call.apply(self, anchor, *(self._batch.values[name] for name in self._leaves))
        return self._ends.finish(self._batch.values | dict(zip(self._work["wanted"], results, strict=True)))

    def _run(self, work: Work) -> Outcome:
        if work["mode"] == "inference":
            return self._ledger.runner.run(work)
        self._ledger.latest = None
        outcome = self._ledger.runner.run(work)
        self._ledger.latest = self._mark
        return outcome

    def forward(self, ctx: Any) -> tuple[Any, ...]:
        outcome = self._run(self._work)
        self._outcome = outcome._replace(results={})
        merged = {name: self._batch.merge(name, pieces) for name, pieces in outcome.results.items()}
        merged = {name: v.to(self._ends.device) if torch.is_tensor(v) else v for name, v in merged.items()}
        results = self._ends.program.results
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(v for n, v in merged.items() if torch.is_tensor(v) and not results[n].differentiable)
        )
        return tuple(merged.values())

    def backward(self, incoming: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        self._refuse_impossible_backward()
        if self._refit is not None:
            self._split_anew(*self._refit())
        gradients = {n: g for n, g in zip(self._work["wanted"], incoming, strict=True) if g is not None}
        pieces = {name: self._batch.share_gradient(name, gradient.detach()) for name, gradient in gradients.items()}
        current, mode = self._ledger.latest is self._mark, self._work["mode"]
        scale = self._multiple_of_guess(gradients) if mode == "loss" else None
        if scale is not None and self._half:
            self._ledger.loss_scale *= scale or 1
            scale = scale if scale == 1 else None
        elif mode == "loss" and scale is None and all(gradient.isfinite().all() for gradient in gradients.values()):
            self._habits.guess_failed = True
        if current and scale is not None:
            outcome = self._outcome
        elif self._buffers_version != self._ledger.buffers_version:
            raise CaptureError("A buffer was written to between this call and its backward. Do it later.")
        elif current and mode == "outputs":
            self._ledger.latest = None
            outcome, scale = self._ledger.runner.backward(self._work["program"], pieces), 1.0
        else:
            outcome, scale = self._repeat(pieces), 1.0
        self._ledger.latest, self._outcome, self._uncommitted = None, Outcome({}), (scale, outcome.pending)
        found = outcome.input_gradients
        return [self._batch.gather_gradient(n, found[n]) * scale if n in found else None for n in self._leaves]

    def _split_anew(self, parts: Sequence[int], recompute: bool) -> None:
        self._work["recompute"] = recompute
        if parts != self._batch.parts:
            feeds = self._work["feeds"]
            self._batch = batch = self._batch.resplit(feeds, parts)
            self._work["feeds"] = {name: [batch.feed(name, index) for index in range(len(parts))] for name in feeds}
            self._work["microbatches"] = len(parts)

    def _refuse_impossible_backward(self) -> None:
        self._ledger.before_backward()
        if torch.is_grad_enabled():
            raise CaptureError(
                "`create_graph=True` asks for a second derivative through the workers, which they cannot give. "
                "Call `pipe.close()` first."
            )
        if self._version != self._ledger.weights_version:
            raise CaptureError(
                "The weights changed between this call of the model and its backward. Call `backward()` before "
                "`optimizer.step()`, and before writing to a parameter or closing the pipeline."
            )

    def _multiple_of_guess(self, gradients: dict[str, torch.Tensor]) -> float | None:
        if gradients.keys() != self._seeds.keys():
            return None
        ratios = [float(gradient.sum()) / float(self._seeds[name]) for name, gradient in gradients.items()]
        close = 8 * max(torch.finfo(gradient.dtype).eps for gradient in gradients.values())
        if not all(math.isfinite(ratio) and math.isclose(ratio, ratios[0], rel_tol=close) for ratio in ratios):
            return None
        return 1.0 if math.isclose(ratios[0], 1, rel_tol=close / 4) else ratios[0]

    def _repeat(self, gradients: Pieces) -> Outcome:
        if self._ends.program.stateful and self._buffers is None:
            raise CaptureError(
                "This backward needs the model's call to run again, but it reads large buffers that the call has "
                "since changed. Call `backward()` once, on the loss, before the next call of the model."
            )
        work = self._work.copy()
        work.update(
            {"mode": "loss", "gradients": gradients, "wanted": [], "repeat": True, "buffers": self._buffers or {}}
        )
        return self._run(work)

    def _commit(self) -> None:
        if self._uncommitted is not None:
            uncommitted, self._uncommitted = self._uncommitted, None
            self._ledger.runner.commit(*uncommitted)


def _copy(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else value


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, invocation: Invocation, anchor: torch.Tensor, *_: torch.Tensor) -> tuple[Any, ...]:
        ctx.invocation, ctx.device = invocation, anchor.device
        return invocation.forward(ctx)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
        anchor = torch.zeros((), device=ctx.device) if ctx.needs_input_grad[1] else None
        return None, anchor, *ctx.invocation.backward(incoming)
