"""The captures of one model. Each holds for some shapes, arguments, branches and Python state."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch

from planner.capture import tree
from planner.capture.branches import draw
from planner.capture.call import BranchGuesses, ModuleCall
from planner.capture.capture import Captured
from planner.capture.cuts import Chain
from planner.capture.divide import lowest_precision
from planner.capture.effects import Effects, EffectTarget, objects_among
from planner.capture.forms import in_form
from planner.capture.indices import IndexCheck
from planner.capture.mistakes import catches
from planner.capture.trace import DATA_DEPENDENT
from planner.driver.command_queue import CommandQueue
from planner.errors import WorkerError
from planner.frontend import output_cache
from planner.frontend.output_cache import OutputCache
from planner.frontend.shapes import ShapeBinder
from planner.frontend.tensors.resident import meta_tensor
from planner.profiling.layers import Layers
from planner.profiling.merged import ready_to_merge
from planner.profiling.proof import Prover, has_unknown_code, is_foreign
from planner.program.batch import PrePostGraph, Values
from planner.program.model import Program
from planner.program.operators import base_name
from planner.program.sizes import symbols_in
from planner.spec.plan import Plan
from planner.spec.profile import GraphRewrite, Profile

_SMALL_OUTPUTS_BYTES = 2**20
_TINY_OUTPUT_BYTES = 2**12
_RAISES_FOR_VALUES = re.compile(
    r"linalg_(?!\w*norm|cross|vecdot)\w+|cholesky\w*|inverse|multinomial|binary_cross_entropy"
)


def signature(call: ModuleCall) -> tuple[Any, ...]:
    """All that must be equal in two calls of one capture, apart from sizes and Python state."""
    tensors = tuple((t.dtype, t.dim(), t.requires_grad and torch.is_grad_enabled()) for t in call.tensors)
    return (
        call.forward,
        torch.is_grad_enabled(),
        call.autocast,
        torch.get_default_dtype(),
        call.kept,
        tensors,
        call.shape,
    )


class Match(NamedTuple):
    """A call, with the capture that holds for it."""

    guarded: GuardedGraph
    call: ModuleCall
    symbols: dict[str, int]
    values: Values


class GuardedGraph:
    """One capture of a model, with what tells whether it holds for a call."""

    def __init__(
        self,
        number: int,
        call: ModuleCall,
        captured: Captured,
        read: Callable[[str], torch.Tensor],
    ) -> None:
        self.number, self.captured, self.chain = number, captured, captured.chain
        self.trace, self.constants = captured.chain.trace, captured.chain.trace.constants
        self.branches = self.trace.branches
        self.signature, self.watch = signature(call), call.watch(captured.chain.trace.outside, only_read=True)
        self.whole = self.chain.program([])
        self._binder = ShapeBinder(self.whole.interface)
        self.pre_post = PrePostGraph(self.whole, self.constants, torch.device("cpu"))
        self.keys = [*dict.fromkeys([*self.whole.stages[0].weights.values(), *self.whole.prologue_weights.values()])]
        self.trainable = [key for name, key in self.whole.stages[0].weights.items() if name in self.trace.roots]
        foreign = any(node.package and node.name in self.chain.division.differentiable for node in self.trace.nodes)
        self.scale_matters = foreign or lowest_precision(self.trace) == torch.float16
        """fp16 underflows, and the backward of another package's operator may clip or round."""
        self.differentiable = torch.is_grad_enabled() and any(r.differentiable for r in self.whole.results.values())
        copies = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in call.tensors]
        self.call = replace(call, tensors=copies, guesses=BranchGuesses())
        self.example: Values = self.pre_post.start(copies, captured.symbols, read) or {}
        """The call that was captured, for profiling and for proofs."""
        self.is_read = False
        """Whether the loop has read an output that was left on the workers, and so probably will again."""
        self.is_read_late = False
        """Whether that took a replay, since the weights had changed."""
        self._layers: tuple[Profile, Layers] | None = None
        self._formed = GraphRewrite(), self.chain

    def match(self, call: ModuleCall, read: Callable[[str], torch.Tensor]) -> Match | None:
        """Bind a call of the same signature, if this capture holds for it as far as the driver can tell."""
        guesses = call.guesses
        if self.branches.answers[: guesses.settled] != guesses.answers[: guesses.settled]:
            return None
        symbols = self._binder.bind(call.tensors)
        if symbols is None or not self._is_drawn() or self.watch.change() is not None:
            return None
        values = self.pre_post.start(call.tensors, symbols, read)
        return None if values is None else Match(self, call, symbols, values)

    def _is_drawn(self) -> bool:
        if not self.branches.by_chance:
            return True
        with torch.random.fork_rng(devices=()):
            return all(self.branches.answers[index] == answer for index, answer in draw(self.branches).items())

    def missed(self, outputs: Sequence[Any]) -> BranchGuesses | None:
        """What a call's outputs tell of its branches, if it should have taken another."""
        late, answers = self.branches.late, self.branches.answers
        seen = dict(zip(late, map(bool, outputs[len(outputs) - len(late) :]), strict=True))
        wrong = next((index for index in late if seen[index] != answers[index]), None)
        return None if wrong is None else BranchGuesses(tuple(seen.get(i, a) for i, a in enumerate(answers)), wrong + 1)

    @cached_property
    def changes(self) -> dict[EffectTarget, list[str]]:
        """The outputs that go to each place which the forward changes."""
        shape = self.trace.output_shape
        if shape.cls is not Effects:
            return {}
        (_, output), (_, changes) = shape.attributes or ()
        names = iter(self.whole.outputs[len(tree.paths(output)) :])
        return {place: [next(names) for _ in tree.paths(each)] for place, each in changes.items or ()}

    @cached_property
    def is_repeated_on_errors(self) -> bool:
        """Whether the forward may catch an error, or stores more than the weights that every call derives anew."""
        derived = self.call.carried() - {slot for slot, _ in self.call.kept}
        return catches(self.trace) or any(kind != "state" or slot not in derived for kind, _, slot in self.changes)

    @cached_property
    def raises_for_values(self) -> bool:
        """Whether it has an operator whose errors a loop may expect, such as that of a singular matrix."""
        return any(_RAISES_FOR_VALUES.fullmatch(base_name(node)) for node in self.trace.nodes)

    @cached_property
    def resident_results(self) -> frozenset[str]:
        """The results that only go into an object such as a cache, and so need not leave the workers."""
        if self.differentiable or self.whole.updates or not self.changes:
            return frozenset()
        containers = tree.containers(tree.unflatten(self.call.shape, self.call.tensors))
        inside = set(map(id, tree.containers(objects_among(containers))))
        stored = Counter(
            name
            for (kind, number, _), names in self.changes.items()
            if kind == "values" or (kind not in ("state", "append") and id(containers[number]) in inside)
            for name in names
        )
        alone = {name for name, count in Counter(self.whole.outputs).items() if stored[name] == count}
        tensors = (name for name in alone & self.whole.results.keys() if self.trace.values[name].shape is not None)
        return frozenset(name for name in tensors if not self.trace.values[name].ragged) - {*self.whole.epilogue.inputs}

    @cached_property
    def splits_freely(self) -> bool:
        """Whether other micro-batches would give the same outputs, in pieces of known sizes."""
        sizes = [size for name in self.whole.results for size in self.trace.values[name].shape or ()]
        unknown = any(DATA_DEPENDENT in symbols_in(size) for size in sizes)
        return not (unknown or self.whole.random or self.whole.batch_statistics)

    @cached_property
    def may_overlap(self) -> bool:
        """Whether a call can be left to run, and be sent again, without the loop's noticing."""
        fed = {*self.whole.stages[0].feeds}.intersection(self.whole.stages[0].differentiable)
        return bool(self.trainable) and not (self.whole.updates or self.branches.late or fed)

    def are_small(self, names: Sequence[str], symbols: dict[str, int]) -> bool:
        """Whether these results are all tensors whose sizes are known, and small together."""
        values = [self.trace.values[name] for name in names]
        known = not any(value.shape is None or value.ragged for value in values)
        return known and sum(value.nbytes(symbols) for value in values) <= 2 * _SMALL_OUTPUTS_BYTES

    def unwanted(self, symbols: dict[str, int]) -> frozenset[str]:
        """The outputs too large to bring back from a training call unasked. Once one is, so are the caches after it."""
        room_bytes, unwanted = _SMALL_OUTPUTS_BYTES, set()
        for name in self._dispensable_beside_cache:
            nbytes = self.trace.values[name].nbytes(symbols)
            room_bytes -= nbytes
            if room_bytes < 0 and nbytes > _TINY_OUTPUT_BYTES:
                unwanted.add(name)
        cached = self.returned_cache.results if self.returned_cache else frozenset()
        return cached | unwanted if unwanted else cached

    @cached_property
    def _dispensable(self) -> list[str]:
        """The results that a training call needs only if the loop reads them."""
        if (loss := self.chain.division.loss) is None:
            return []
        needed = {*self.whole.epilogue.inputs, loss, *chain.from_iterable(self.changes.values())}
        results = (name for name in dict.fromkeys(self.whole.outputs) if name in self.whole.results)
        return [name for name in results if name not in needed and not self.trace.values[name].ragged]

    @cached_property
    def _dispensable_beside_cache(self) -> list[str]:
        return [name for name in self._dispensable if not (self.returned_cache and name in self.returned_cache.results)]

    @cached_property
    def returned_cache(self) -> OutputCache | None:
        """The cache of many tensors that a training call returns, if it does."""
        tensors = {name for name in self._dispensable if self.trace.values[name].shape is not None}
        if self.changes or len(tensors) < output_cache.MANY_TENSORS:
            return None
        return output_cache.find_cache(self.trace.output_shape, self.whole.outputs, tensors)

    def like(self, name: str, symbols: dict[str, int]) -> torch.Tensor:
        """A tensor like that result, on the meta device."""
        return meta_tensor(tuple(self.trace.values[name].size(symbols)), self.trace.values[name].dtype)

    @cached_property
    def indices(self) -> IndexCheck:
        """The check of a call's labels and indices."""
        return IndexCheck(self.trace, self.captured.symbols)

    @cached_property
    def output_names(self) -> Sequence[str]:
        return [path.removeprefix("output." * bool(self.changes)) for path in tree.paths(self.trace.output_shape)]

    def _chain(self, form: GraphRewrite) -> Chain:
        if self._formed[0] != form:
            self._formed = form, in_form(self.chain.division, self.captured.symbols, form)
        return self._formed[1]

    def _positions(self, profile: Profile) -> list[int]:
        return self._chain(profile.form).positions([layer.anchor for layer in profile.layers[1:]])

    def on_demand(self, profile: Profile) -> frozenset[str]:
        """The results that a plan with this profile computes only for a call that wants them."""
        return frozenset(self.whole.results.keys() - self._chain(profile.form).division.program.results.keys())

    def layers(self, profile: Profile) -> Layers:
        """This capture, cut into the layers of a profile that may come from another."""
        if self._layers is None or self._layers[0] is not profile:
            self._layers = profile, Layers(self._chain(profile.form), self._positions(profile))
        return self._layers[1]

    def cut(self, plan: Plan) -> Program:
        """This capture as the stages of a plan."""
        positions = self._positions(plan.profile)
        program = self._chain(plan.profile.form).program([positions[stage.layers[0] - 1] for stage in plan.stages[1:]])
        if not self.differentiable:
            return program
        program = self.layers(plan.profile).put_into(program, [stage.layers for stage in plan.stages])
        merges = self.may_overlap and plan.profile.times_merged_calls
        return ready_to_merge(program, self._chain(plan.profile.form).trace) if merges else program

    def vet(self, plan: Plan, queue: CommandQueue, read: Callable[[str], torch.Tensor]) -> None:
        """Raise unless each worker that is unlike the driver computes its stage as the driver does."""
        prover, device = Prover(queue), self.captured.device
        for stage in plan.stages:
            for name in stage.devices:
                info = queue.session.workers[name]
                if not (is_foreign(info, device) or has_unknown_code(self.trace.nodes)):
                    continue
                layers = self.layers(plan.profile)
                faults = prover.faults(
                    name, layers, range(*stage.layers), self.example, self.captured.symbols, read, device
                )
                for index, reason in faults.items():
                    raise WorkerError(
                        f"{name} (torch {info.torch_version} on {info.device}) cannot be trusted with layer "
                        f"{plan.profile.layers[index].name}: {reason}. Upgrade torch there, pin that layer to another "
                        f"device, or pass `exclude=[{name!r}]`.",
                        device=name,
                    )
