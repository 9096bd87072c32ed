"""The calls that run on a worker, from their `DeviceProgram` until the driver has their results and gradients."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from planner.program.batch import Values
from planner.program.merging import in_model, of_call
from planner.program.settings import apply_settings
from planner.protocol.job_messages import Act, DeviceProgram, FinishBackward
from planner.schedule.actions import Kind
from planner.worker.context import JobContext
from planner.worker.executor import Downloads, Execution
from planner.worker.measuring.meter import Meter
from planner.worker.reducer import Reducer
from planner.worker.scheduler import ActionScheduler
from planner.worker.stage import LoadedStage
from planner.worker.store import Store


@dataclass(eq=False)
class _RunningCall:
    program: DeviceProgram
    executions: dict[int, Execution]
    """The call's execution on each stage."""
    has_backward: bool = False

    def forwards_done(self) -> bool:
        return not any(execution.forwards_left for execution in self.executions.values())


def _arrived(downloads: list[Downloads]) -> dict[int, Values]:
    values: dict[int, Values] = {}
    for each in downloads:
        while each:
            microbatch, wait = each.popitem()
            values.setdefault(microbatch, {}).update(wait())
    return values


def _separated(values: Values) -> Values:
    return {of_call(name, call): own for name, each in values.items() for call, own in enumerate(each)}


def _listed(results: Values) -> Values:
    """Undo `_separated`. A merged stage has each result's in the order of the calls."""
    lists: Values = {}
    for name, own in results.items():
        lists.setdefault(in_model(name), []).append(own)
    return lists


class Calls:
    """One call without gradients at a time, and beside it the training calls whose gradients add up."""

    def __init__(self, context: JobContext, store: Store, meter: Meter) -> None:
        self._context, self._store, self._meter = context, store, meter
        self.scheduler = ActionScheduler(context, meter)
        self._calls: dict[int, _RunningCall] = {}
        self._to_answer: list[_RunningCall] = []
        """The calls whose results go to the driver unasked."""
        self._trainable: set[str] = set()
        """The weights that the latest training call trains, and so do those that join it."""

    def begin(self, program: DeviceProgram, stages: Mapping[int, LoadedStage]) -> None:
        """Set a call up. An earlier training call that has not been given its backward never will be."""
        alike = [call for call in self._calls.values() if call.program.train == program.train]
        self._drop([call for call in alike if not call.has_backward])
        if not program.joins:
            self.catch_up()
            self._forget(alike)
        if program.train and not program.joins:
            self.scheduler.clear()
            self._store.drop_pending()
        self._store.kept = {program.call.number: {}} if program.kept else {}
        apply_settings(program.call.torch_settings)
        if program.train:
            self._trainable = trainable = self._trainable if program.joins else set(program.call.trainable)
            self._store.bring_back(trainable if self._store.offloader.share else ())
            for key, weight in self._store.weights.items():
                if weight.requires_grad != (key in trainable):
                    weight.requires_grad_(key in trainable)
        if calls := range(len(program.seeds)):
            wanted = [of_call(name, call) for name in program.call.wanted for call in calls]
            program = replace(program, call=replace(program.call, wanted=wanted))
        elif program.with_logits:
            stages = {index: loaded.with_logits for index, loaded in stages.items()}
        sharing = program.stages if program.train and len(program.stages) > 1 else ()
        uses = Counter(key for own in sharing for key in set(stages[own.index].stage.weights.values()))
        parts = self._store, self._context, self._meter, {key for key, count in uses.items() if count > 1}
        executions = {own.index: Execution(program, own, stages[own.index], *parts) for own in program.stages}
        self._calls[program.number] = call = _RunningCall(program, executions)
        self._to_answer += [call] * (program.reply is not None)

    def _drop(self, calls: list[_RunningCall]) -> None:
        for call in calls:
            for execution in call.executions.values():
                self.scheduler.drop(execution)

    def _forget(self, calls: list[_RunningCall]) -> None:
        self._drop(calls)
        for call in calls:
            del self._calls[call.program.number]

    def add(self, act: Act) -> None:
        """Queue an action."""
        call = self._calls[act.call]
        call.has_backward |= act.action.kind is Kind.BACKWARD
        values = _separated(act.values) if call.program.seeds else act.values
        self.scheduler.add(call.executions[act.action.stage], act.action, values)

    @property
    def busy(self) -> bool:
        """Whether there is work for `advance`."""
        return self.scheduler.busy or any(call.forwards_done() for call in self._to_answer[:1])

    def advance(self, called_away: Callable[[], bool]) -> None:
        """Do a little of what is queued, or wait until that can be done or the worker is `called_away`."""
        due = bool(self._to_answer) and self._to_answer[0].forwards_done()
        if self.scheduler.busy:
            self.scheduler.advance(called_away, self._answer)
        if due or not self._context.device.runs_behind:  # A GPU gets one more action before the host waits for it.
            self._answer()

    def _answer(self) -> None:
        while self._to_answer and self._to_answer[0].forwards_done():
            call = self._to_answer.pop(0)
            assert call.program.reply is not None
            results = _arrived([each.results for each in call.executions.values()])
            self._context.reply(call.program.reply, {0: _listed(results[0])} if call.program.seeds else results)

    def _run_until(self, done: Callable[[], bool]) -> None:
        while self.scheduler.queued and not done():
            self.advance(lambda: False)
        self._answer()

    def catch_up(self) -> None:
        """Run the forwards and backwards that are queued."""
        self._run_until(lambda: False)

    def _wait_for(self, downloads: list[Downloads]) -> dict[int, Values]:
        """A kernel's error shows only once the host waits, and must be this call's, whatever it brings back."""
        self._context.device.wait()
        self._context.peers.flush()
        return _arrived(downloads)

    def take_results(self, number: int) -> dict[int, Values]:
        """Run a call's forwards, and give the results of each micro-batch."""
        call = self._calls[number]
        self._run_until(call.forwards_done)
        return self._wait_for([execution.results for execution in call.executions.values()])

    def finish_backward(self, command: FinishBackward) -> tuple[list[str], dict[int, Values], list[str]]:
        """Run all backwards, and give the answer to the command."""
        weights, scheduler = self._store.weights, self.scheduler
        scheduler.sum_with(Reducer(command, weights, scheduler.owes, self._context) if command.buckets else None)
        self.catch_up()
        scheduler.finish()
        calls = [call for call in self._calls.values() if call.program.train]
        gradients = self._wait_for([each.input_gradients for call in calls for each in call.executions.values()])
        self._forget(calls[:-1])
        pending = {key: weight.grad for key, weight in weights.items() if weight.grad is not None}
        return list(pending), gradients, [key for key, gradient in pending.items() if gradient.is_sparse]

    def restore_buffers(self, number: int, after: int | None) -> int:
        """Take back what a call that raised did to the buffers of the stages after one, by default the one that raised
        here. Returns that stage."""
        executions = self._calls[number].executions if number in self._calls else {}
        if after is None:
            after = min((index for index, each in executions.items() if each.failed), default=-1)
        for index, execution in executions.items():
            if index > after:
                execution.restore_buffers()
        return after

    def abort(self) -> None:
        """Forget what is queued. A call that only waits for its backward may still get it."""
        self.scheduler.clear()
        self._to_answer.clear()

    def end(self) -> None:
        """Forget all calls."""
        self.abort()
        self._forget(list(self._calls.values()))
