"""Writes down a script's first steps, for `--verify`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from planner import patches
from planner.capture import tree
from planner.capture.padding import zeros_for_padding
from planner.errors import ConfigError
from planner.frontend.optimizers.stepping import parameters_of
from planner.frontend.pipeline import Pipeline, job_of
from planner.frontend.tensors.future import remote_future
from planner.launch.arithmetic import TOLERANCES, arithmetic_of_the_cpu, has_tf32, uses_tf32
from planner.launch.job import LaunchedJob
from planner.launch.process_tree import ProcessTree
from planner.launch.randomness import DisableRandomness, repeatable
from planner.launch.shield import Shield
from planner.launch.watcher import FoundModel, Watcher
from planner.program.files import save_tensors
from planner.program.tagged import torch_name
from planner.program.widening import Float32Arithmetic
from planner.spec.files import write_text

FACTS = "facts.json"
"""Written last, and only by a run that took all its steps."""
INITIAL = "initial "
"""Before the name of a weight, marks its value when its model was found, within that step."""
_OUTPUT_BYTES = 2**20
_PATIENCE = 10
"""A model that steps more rarely than another by over this factor is not waited for."""


def step_file(folder: Path, step: int) -> Path:
    """The tensors of a step of any model, in the order of their taking. Step 0 has the weights at the start."""
    return folder / f"{step}.safetensors"


class StepRecording:
    """One run of a script, plain or pipelined, that is stopped right after its last wanted step."""

    def __init__(
        self,
        folder: Path,
        steps: int,
        names: Sequence[str],
        job: LaunchedJob | None,
        tree: ProcessTree,
        say: Callable[[str], None],
        stop: Callable[[int], NoReturn],
        *,
        widened: bool = False,
    ) -> None:
        """Without a `job` the run is plain. `stop` takes an exit status, and lets no more of the script run.

        If `widened`, the models' calls and all backwards compute in float32 what they have in half precision.
        """
        self._rounding: AbstractContextManager[Any] = Float32Arithmetic() if widened else nullcontext()
        self._folder, self._wanted, self._job, self._say, self._stop = folder, steps, job, say, stop
        self._watcher, self._tree, self._number = Watcher(self, names, say), tree, tree.add("recording")
        self._modules: dict[FoundModel, nn.Module] = {}
        """Keeps the models alive, so that they are the same in both runs."""
        self._models: list[FoundModel] = []
        """The first that trains, and those that were called since."""
        self._randomness = DisableRandomness(lambda precision: self._precisions.add(precision))
        self._steps: Counter[FoundModel] = Counter()
        self._order: list[FoundModel] = []
        self._calls: Counter[FoundModel] = Counter()
        self._other_steps: Counter[int] = Counter()
        self._tensors: dict[str, torch.Tensor] = {}
        self._read: set[int] = set()
        self._numbers: dict[int, int] = {}
        """The number of each optimizer, by its id."""
        self._precisions: set[torch.dtype] = set()
        self._devices: set[torch.device] = set()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Surround the script."""

        def checked_backward(backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if not self._watcher.optimizers():
                self._fail("The script has no torch.optim optimizer at its first backward, so no step can be counted.")
            with self._rounding:
                backward(*args, **kwargs)

        with (
            Shield(self._folder / f"files-{self._number}").protecting(),
            repeatable(self._number),
            self._watcher.watching(),
            patches.wrap(
                torch.autograd, "backward", checked_backward, "launch", "--verify counts an optimizer's steps."
            ),
            zeros_for_padding("launch"),
        ):
            yield

    @property
    def trains(self) -> bool:
        """Whether this process has a model that trains."""
        return bool(self._models)

    def conclude(self, status: int) -> NoReturn:
        """Stop once the script has ended: with 0 only if it took all the steps."""
        steps = min((self._steps[model] for model in self._models if not model.frozen), default=0)
        if status:
            self._fail(f"The script ended with status {status} after {steps} of {self._wanted} steps.")
        if not self._models:
            untrained = "The script trains none of its models, and --verify compares steps of training."
            self._fail(untrained if self._modules else self._watcher.why_no_model(self._watcher.missing))
        if max(self._steps.values(), default=0) >= self._wanted:
            self._finish()
        self._fail(f"The script ended after {steps} of {self._wanted} steps. Give --verify fewer.")

    def _fail(self, reason: str) -> NoReturn:
        self._say(f"Nothing was verified. {reason}")
        self._end(1)

    def _end(self, status: int) -> NoReturn:
        try:
            if self._job:
                self._job.close()
        finally:
            self._stop(status)

    def _keep(self, name: str, tensor: torch.Tensor) -> None:
        self._tensors[name] = tensor.detach().clone().to_dense().cpu()

    def _of(self, model: FoundModel) -> str:
        """What sets a model's tensors apart from the first one's."""
        return "" if model is self._models[0] else f" in {model.label}"

    def _named(self, models: Iterable[FoundModel], optimizers: Iterable[Optimizer]) -> dict[str, torch.Tensor]:
        """The trainable parameters of the models, and those beside all models that the optimizers have."""
        named: dict[str, torch.Tensor] = {
            name + self._of(model): p for model in models for name, p in model.module.named_parameters()
        }
        own = {id(parameter) for model in self._models for parameter in model.module.parameters()}
        for optimizer in optimizers:
            number = self._numbers.setdefault(id(optimizer), len(self._numbers) + 1)
            whose = type(optimizer).__name__ + f" {number}" * (number > 1)
            for place, parameter in enumerate(parameters_of(optimizer)):
                if id(parameter) not in own:
                    named[f"parameter {place} of {whose}, outside the model"] = parameter
        return {name: parameter for name, parameter in named.items() if parameter.requires_grad}

    def _write(self, model: FoundModel, optimizers: Sequence[Optimizer]) -> None:
        for name, parameter in self._named([model], optimizers).items():
            self._keep(f"weight {name}", parameter)
        for name, buffer in model.module.named_buffers():
            self._keep(f"buffer {name}{self._of(model)}", buffer)
        save_tensors(step_file(self._folder, len(self._order)), self._tensors)
        self._tensors, self._calls = {}, Counter()
        self._read -= set(map(id, optimizers))

    def start(self, model: FoundModel, optimizers: Sequence[Optimizer]) -> None:
        """Note the first weights, and take the model's randomness out."""
        self._modules[model] = model.module
        if not (model.frozen or self._models):
            if self._tree.add("trains"):
                self._fail("Two processes of the command train at once. Verify the script of one of them.")
            self._enter(model)
            self._write(model, optimizers)
        elif not model.frozen:
            self._enter(model)
            for name, parameter in self._named([model], ()).items():
                self._keep(f"{INITIAL}weight {name}", parameter)
        self._randomness.apply(model.module)
        if self._job:
            self._job.start(model, optimizers)

    def _enter(self, model: FoundModel) -> None:
        self._models.append(model)
        self._precisions |= {p.dtype for p in model.module.parameters() if p.is_floating_point()}
        self._devices |= {p.device for p in model.module.parameters()}

    def stop(self, model: FoundModel) -> None:
        """Forget a frozen model."""
        if self._job:
            self._job.stop(model)
        self._models = [each for each in self._models if each is not model]
        del self._modules[model]

    def note_own_pipeline(self) -> None:
        """Stop a script that has no plain run."""
        self._fail("The script calls `parallelize` itself, so it has no plain run. Take that line out.")

    def call(self, model: FoundModel, run: Callable[[], Any], arguments: Any) -> Any:
        """Run a call, and note its data and its small outputs, once training has begun."""
        if not self._models:
            return run()
        if model not in self._models:
            self._enter(model)
        self._calls[model] += 1
        which = f"of call {self._calls[model]}{self._of(model)}"
        for number, tensor in enumerate(tree.flatten(arguments)[0], 1):
            if not tensor.requires_grad:
                self._keep(f"input {number} {which}", tensor)
        before = _generators()
        with self._rounding:
            result = run()
        if self._job is None and not all(map(torch.equal, before, _generators())):
            raise ConfigError(
                f"{type(model.called).__name__} draws random numbers in a way that --verify cannot take out. It knows "
                "dropout, rand, randn, bernoulli, normal_ and uniform_. Turn the other draws off to verify."
            )
        outputs, shape = tree.flatten(result)
        for path, tensor in zip(tree.paths(shape), outputs, strict=True):
            if not remote_future(tensor) and tensor.nbytes <= _OUTPUT_BYTES:
                self._keep(f"output {f'`{path}` ' if path else ''}{which}", tensor)
        return result

    def infer(self, model: FoundModel, forward: Callable[[], Any]) -> Any:
        """Run a frozen model's forward."""
        return self._job.infer(model, forward) if self._job else forward()

    def _keep_gradients(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._read:
            self._read.add(id(optimizer))
            own = set(map(id, parameters_of(optimizer)))
            for name, parameter in self._named(self._models, [optimizer]).items():
                if id(parameter) in own and parameter.grad is not None:
                    self._keep(f"gradient of {name}", parameter.grad)

    def before_step(self, optimizer: Optimizer, frame: FrameType, *, closure: bool) -> None:
        """Note the gradients, unless the step has yet to compute them."""
        if not closure:
            self._keep_gradients(optimizer)

    def after_step(self, model: FoundModel, optimizers: Sequence[Optimizer]) -> None:
        """Write the step down, and stop if each trained model has taken enough."""
        if model not in self._models:
            return
        self._steps[model] += 1
        self._order.append(model)
        for optimizer in optimizers:
            self._keep_gradients(optimizer)
        self._write(model, optimizers)
        expected = max(
            self._watcher.expected, sum(not each.frozen for each in self._models) + len(self._watcher.missing)
        )
        done = sum(steps >= self._wanted for steps in self._steps.values())
        if done >= expected or self._steps[model] >= _PATIENCE * self._wanted:
            self._finish()

    def _finish(self) -> NoReturn:
        launched = self._pipes()
        names = {model: model.label if len(launched) > 1 else type(model.called).__name__ for model in launched}
        facts = {
            "steps": [self._of(model) for model in self._order],
            "trained": [names[model] for model in launched if self._steps[model]],
            "frozen": [names[model] for model in launched if not self._steps[model]],
            "arithmetic": self._arithmetic(),
            "chosen": self._chosen_differences(),
            "devices": list(dict.fromkeys(name for each in launched.values() for name in each.plan.devices)),
        }
        write_text(self._folder / FACTS, json.dumps(facts))
        self._end(0)

    def _pipes(self) -> dict[FoundModel, Pipeline]:
        pipes: Any = self._job.pipes if self._job else {}
        return {model: pipes[model] for model in self._models if model in pipes}

    def _arithmetic(self) -> list[str]:
        """The names of the kinds of arithmetic that have run."""
        pipes = self._pipes().values()
        workers = [job_of(pipe).driver.workers[name] for pipe in pipes for name in pipe.plan.devices]
        able = [each.device_type == "cuda" and not each.lacks_bf16 for each in workers] or map(has_tf32, self._devices)
        found = {arithmetic_of_the_cpu(), *(TOLERANCES.keys() & set(map(torch_name, self._precisions)))}
        return [*found, *["TF32"] * (any(able) and uses_tf32(model.module for model in self._models))]

    def _chosen_differences(self) -> list[str]:
        """The options of this run that change the training on purpose."""
        found = []
        for model, pipe in self._pipes().items():
            plan, asked = pipe.plan, job_of(pipe).driver.options
            norms = (each for each in model.module.modules() if each.training and hasattr(each, "running_mean"))
            found += ["microbatch_size"] * (asked.microbatch_size is not None and next(norms, None) is not None)
            found += ["compress"] * any(stage.compress for stage in plan.stages)
        return found

    def other_step(self, optimizer: Optimizer) -> None:
        """Stop a script that has taken its steps with no model found."""
        self._other_steps[id(optimizer)] += 1
        waiting = len(self._watcher.optimizers()) > 1  # A GAN's other half may step first.
        if not self._models and self._other_steps[id(optimizer)] >= self._wanted + waiting:
            self._fail(self._watcher.why_no_model(self._watcher.missing))


def _generators() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
