"""One call of a program, as a node of the driver's autograd graph.

A call that returns a loss runs its backward at once, from a guess at the gradient that will arrive, and leaves the
result pending. If the real gradient is a multiple of the guess, `backward()` only commits. In every other case (another
output was used too, a later call took the workers, a second backward, a new fp16 loss scale) the call runs again, with
the same random draws, from the real gradient. So the guess decides the speed and never the result.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from planner.driver.driver import Outcome
from planner.driver.entries import JournalEntry, Pieces, Recomputation, RunBackward, RunCall
from planner.errors import CaptureError, ConfigError
from planner.program.batch import Batch, PrePostGraph
from planner.program.model import Program
from planner.program.settings import current_settings
from planner.protocol.job_messages import CallSettings, CommitGradients
from planner.schedule.actions import Mode

_WEIGHTS_CHANGED = (
    "The weights changed between this call of the model and its backward. Call `backward()` before "
    "`optimizer.step()`, and before writing to a parameter or closing the pipeline."
)


@dataclass(eq=False)
class _Link:
    """Leads from the autograd graph to a call, and so to its batch, for as long as a backward is possible."""

    call: PendingCall | None
    to_commit: PendingCall | None = None

    def backward(self, incoming: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        if (call := self.call) is None:
            raise CaptureError(_WEIGHTS_CHANGED)
        gradients, self.to_commit = call.backward(incoming), call
        return gradients

    def commit(self, _: torch.Tensor) -> None:
        call, self.to_commit = self.to_commit, None
        if call is not None:
            call.commit()


@dataclass
class CallState:
    """What the calls of one pipeline share."""

    held: object = None
    """Marks the call whose activations or pending gradients the workers have."""
    weights_version: int = 0
    buffers_version: int = 0
    """Counts writes by the loop; those of the model itself do not count."""
    loss_scale: float = 1.0
    wrong_guesses: set[int] = field(default_factory=set)
    """The programs whose backward did not come through their loss alone, and probably will not again."""
    reads_outputs: set[int] = field(default_factory=set)
    """The programs of which the loop has read an output that was not kept, and probably will again."""
    links: weakref.WeakSet[_Link] = field(default_factory=weakref.WeakSet)

    @property
    def versions(self) -> tuple[int, int]:
        return self.weights_version, self.buffers_version

    def is_at(self, versions: tuple[int, int]) -> bool:
        """Whether nothing was written to the model since it had these `versions`."""
        return self.versions == versions

    def values_changed(self, parameters: bool = True) -> None:
        """Note a write to parameters, or only to buffers. Earlier calls can then not run again."""
        self.weights_version += parameters
        self.buffers_version += 1
        while parameters and self.links:  # A loop may keep its losses.
            self.links.pop().call = None


def call_settings(number: int, program: Program, trainable: Sequence[str], unwanted: Collection[str]) -> CallSettings:
    """Those of a new call. Only a program with randomness draws a seed, so that data is shuffled as on one device."""
    seed = int(torch.randint(2**62, (), device="cpu")) if program.random else 0
    wanted = [name for name in program.results if name not in unwanted]
    return CallSettings(number, wanted, list(trainable), seed, current_settings(), repeat=False, buffers={})


class PendingCall:
    """A call from its start to the commit of its gradients."""

    def __init__(
        self,
        state: CallState,
        apply: Callable[[JournalEntry], Any],
        pre_post: PrePostGraph,
        batch: Batch,
        settings: CallSettings,
        mode: Mode,
        *,
        recompute: Recomputation | None = None,
        scale_matters: bool = False,
        buffers: dict[str, torch.Tensor] | None = None,
        before_backward: Callable[[], None] = lambda: None,
        refit: Callable[[], tuple[Sequence[int], Recomputation | None]] | None = None,
    ) -> None:
        """`scale_matters` says that gradients may not be in proportion to the loss's scale. `buffers` are what a
        stateful program needs to run again. `before_backward` brings the versions of `state` up to date. For a
        call that was fitted for inference, `refit` gives the rows of each micro-batch and what to recompute."""
        self._state, self._apply, self._pre_post, self._batch, self._settings = state, apply, pre_post, batch, settings
        self._scale_matters, self._before_backward, self._refit = scale_matters, before_backward, refit
        fed, count = dict.fromkeys(name for stage in pre_post.program.stages for name in stage.feeds), len(batch.parts)
        self._leaves = [name for name in fed if torch.is_tensor(value := batch.values[name]) and value.requires_grad]
        self._seeds = pre_post.loss_seeds(batch.values) if mode == "loss" else {}
        self._seeds = {name: seed * (state.loss_scale if scale_matters else 1) for name, seed in self._seeds.items()}
        # Copies, since the loop may refill its tensors before the call has to run again.
        feeds = {name: [_copy(batch.feed(name, index)) for index in range(count)] for name in fed}
        gradients = {name: batch.share_gradient(name, seed) for name, seed in self._seeds.items()}
        self._entry = RunCall(settings, mode, count, feeds, gradients, recompute, symbols=batch.symbols)
        self._mark, self._version = object(), state.weights_version
        self._buffers, self._buffers_version = buffers, state.buffers_version
        self._outcome = Outcome({})
        self._uncommitted: CommitGradients | None = None
        self._names = list(settings.wanted)
        self._fetched: dict[str, Any] = {}

    def outputs(self, placeholders: Mapping[str, torch.Tensor]) -> list[Any]:
        """Run the call, and return its outputs, whose backward leads here. `placeholders` stand for unwanted ones."""
        self._names += placeholders
        # Committing when this leaf gets its gradient tells `backward()` from `autograd.grad`, which must leave none.
        trains = bool(self._settings.trainable) and torch.is_grad_enabled()
        anchor = torch.zeros((), device=self._pre_post.device, requires_grad=trains)
        link, leaves = _Link(self), [self._batch.values[name] for name in self._leaves]
        if anchor.requires_grad:
            anchor.register_post_accumulate_grad_hook(link.commit)
        results = _CallNode.apply((self, link, placeholders), anchor, *leaves)
        self._state.links.add(link)
        return self._pre_post.finish(self._batch.values | dict(zip(self._names, results, strict=True)))

    def _run(self, entry: RunCall) -> Outcome:
        if entry.mode == "inference":
            return self._apply(entry)
        self._state.held = None
        outcome = self._apply(entry)
        self._state.held = self._mark
        return outcome

    def fetch(self, name: str, label: str) -> torch.Tensor:
        """Give an unwanted result, once. The forwards run again for all of them, with the same random draws."""
        if name not in self._fetched:
            self._state.reads_outputs.add(self._settings.program)
            self._before_backward()
            if not self._state.is_at((self._version, self._buffers_version)) or not self._repeatable:
                raise ConfigError(
                    f"The output `{label}` is large, so its call left it on the workers, and the model has changed "
                    "since. Read it before `optimizer.step()`, or pass `keep_outputs=True` to `parallelize`."
                )
            wanted = self._names[len(self._settings.wanted) :]
            settings = replace(self._settings, wanted=wanted, repeat=True, buffers=self._buffers or {})
            again = replace(self._entry, call=settings, mode="inference", gradients={}, calls=1)
            self._fetched = self._merged(self._run(again).results)
        return self._fetched.pop(name)

    @property
    def largest_part(self) -> int:
        """The rows of its largest micro-batch."""
        return max(self._batch.parts)

    def _note_gradients(self, gradients: Mapping[str, torch.Tensor]) -> None:
        """A result that was not wanted may never have been computed, so a gradient of it needs a new forward."""
        if self._state.held is self._mark and not gradients.keys() <= set(self._settings.wanted):
            self._state.held = None

    @property
    def _repeatable(self) -> bool:
        return not self._pre_post.program.stateful or self._buffers is not None

    def _merged(self, results: Pieces) -> dict[str, Any]:
        merged = {name: self._batch.merge(name, pieces) for name, pieces in results.items()}
        return {name: v.to(self._pre_post.device) if torch.is_tensor(v) else v for name, v in merged.items()}

    def results(self) -> dict[str, Any]:
        """Run the stages, and merge their results."""
        outcome = self._run(self._entry)
        self._outcome = outcome._replace(results={})
        return self._merged(outcome.results)

    def forward(self, ctx: Any, placeholders: Mapping[str, torch.Tensor]) -> tuple[Any, ...]:
        """Give the node's outputs."""
        merged = self.results() | {name: tensor.detach() for name, tensor in placeholders.items()}
        results = self._pre_post.program.results
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(v for n, v in merged.items() if torch.is_tensor(v) and not results[n].differentiable)
        )
        return tuple(merged.values())

    def backward(self, incoming: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Have the weights' gradients pending for what has come in, and return those of the inputs."""
        self._refuse_impossible_backward()
        if self._refit is not None:
            self._split_anew(*self._refit())
        gradients = {n: g.to_dense() for n, g in zip(self._names, incoming, strict=True) if g is not None}
        self._note_gradients(gradients)
        # Copies, since the journal may hold on to them.
        pieces = {name: self._batch.share_gradient(name, _copy(gradient)) for name, gradient in gradients.items()}
        current, mode = self._state.held is self._mark, self._entry.mode
        scale = self._multiple_of_guess(gradients) if mode == "loss" else None
        if scale is not None and self._scale_matters:
            self._state.loss_scale *= scale or 1
            scale = scale if scale == 1 else None
        elif mode == "loss" and scale is None and all(gradient.isfinite().all() for gradient in gradients.values()):
            self._state.wrong_guesses.add(self._settings.program)
        if current and scale is not None:
            outcome = self._outcome
        elif self._buffers_version != self._state.buffers_version:
            raise CaptureError("A buffer was written to between this call and its backward. Do it later.")
        elif current and mode == "outputs":
            self._state.held = None
            outcome, scale = self._apply(RunBackward(self._settings.program, pieces)), 1.0
        else:
            outcome, scale = self._repeat(pieces), 1.0
        self._state.held, self._outcome = None, Outcome({})
        self._uncommitted = CommitGradients(scale, list(outcome.pending))
        found = outcome.input_gradients
        return [self._batch.gather_gradient(n, found[n]) * scale if n in found else None for n in self._leaves]

    def _split_anew(self, parts: Sequence[int], recompute: Recomputation | None) -> None:
        feeds = self._entry.feeds
        if parts != self._batch.parts:
            self._batch = self._batch.resplit(feeds, parts)
            feeds = {name: [self._batch.feed(name, index) for index in range(len(parts))] for name in feeds}
        self._entry = replace(self._entry, feeds=feeds, microbatches=len(parts), recompute=recompute)

    def _refuse_impossible_backward(self) -> None:
        self._before_backward()
        if torch.is_grad_enabled():
            raise CaptureError(
                "`create_graph=True` asks for a second derivative through the workers, which they cannot give. "
                "Call `pipe.close()` first."
            )
        if self._version != self._state.weights_version:
            raise CaptureError(_WEIGHTS_CHANGED)

    def _multiple_of_guess(self, gradients: dict[str, torch.Tensor]) -> float | None:
        if gradients.keys() != self._seeds.keys():
            return None
        ratios = [float(gradient.sum()) / float(self._seeds[name]) for name, gradient in gradients.items()]
        close = 8 * max(torch.finfo(gradient.dtype).eps for gradient in gradients.values())
        if not all(math.isfinite(ratio) and math.isclose(ratio, ratios[0], rel_tol=close) for ratio in ratios):
            return None
        return 1.0 if math.isclose(ratios[0], 1, rel_tol=close / 4) else ratios[0]

    def _repeat(self, gradients: Pieces) -> Outcome:
        if not self._repeatable:
            raise CaptureError(
                "This backward needs the model's call to run again, but it reads large buffers that the call has "
                "since changed. Call `backward()` once, on the loss, before the next call of the model."
            )
        settings = replace(self._settings, wanted=[], repeat=True, buffers=self._buffers or {})
        return self._run(replace(self._entry, call=settings, mode="loss", gradients=gradients, calls=1))

    def commit(self) -> None:
        """Add the gradients of the last backward to those that the user sees."""
        if self._uncommitted is not None:
            uncommitted, self._uncommitted = self._uncommitted, None
            self._apply(uncommitted)


def _copy(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else value


class _CallNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: tuple[PendingCall, _Link, Any], anchor: torch.Tensor, *_: Any) -> tuple[Any, ...]:
        (call, ctx.link, placeholders), ctx.zero = parts, torch.zeros_like(anchor)
        return call.forward(ctx, placeholders)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
        return None, ctx.zero if ctx.needs_input_grad[1] else None, *ctx.link.backward(incoming)
