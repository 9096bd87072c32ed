"""Writes down a script's first steps, for `--verify`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from planner import patches
from planner.capture import tree
from planner.capture.padding import zeros_for_padding
from planner.errors import ConfigError
from planner.frontend.optimizers.stepping import parameters_of
from planner.frontend.pipeline import job_of
from planner.frontend.tensors.future import remote_future
from planner.launch.arithmetic import TOLERANCES, arithmetic_of_the_cpu, has_tf32, uses_tf32
from planner.launch.job import LaunchedJob
from planner.launch.randomness import DisableRandomness, repeatable
from planner.launch.script import run_as_main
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
        self._watcher = Watcher(self, names, say)
        self._models: list[FoundModel] = []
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

    def run(self, script: str, arguments: Sequence[str]) -> NoReturn:
        """Run the script, and stop with 0 only if it took all the steps."""

        def checked_backward(backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if not self._watcher.optimizers():
                self._fail("The script has no torch.optim optimizer at its first backward, so no step can be counted.")
            with self._rounding:
                backward(*args, **kwargs)

        with (
            Shield(self._folder / "files").protecting(),
            repeatable(),
            self._watcher.watching(),
            patches.wrap(
                torch.autograd, "backward", checked_backward, "launch", "--verify counts an optimizer's steps."
            ),
            zeros_for_padding("launch"),
        ):
            status = run_as_main(script, arguments, self._say)
            steps = min((self._steps[model] for model in self._models if not model.frozen), default=0)
            if status:
                self._fail(f"The script ended with status {status} after {steps} of {self._wanted} steps.")
            if not self._models:
                self._fail(self._watcher.why_no_model())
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
        self._models.append(model)
        self._precisions |= {p.dtype for p in model.module.parameters() if p.is_floating_point()}
        self._devices |= {p.device for p in model.module.parameters()}
        if len(self._models) == 1:
            self._write(model, optimizers)
        elif not model.frozen:
            for name, parameter in self._named([model], ()).items():
                self._keep(f"{INITIAL}weight {name}", parameter)
        DisableRandomness(self._precisions.add).apply(model.module)
        if self._job:
            self._job.start(model, optimizers)

    def call(self, model: FoundModel, run: Callable[[], Any], arguments: Any) -> Any:
        """Run a call, and note its data and its small outputs."""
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
                f"{type(model.module).__name__} draws random numbers in a way that --verify cannot take out. It knows "
                "dropout, rand, randn, bernoulli, normal_ and uniform_. Turn the other draws off to verify."
            )
        outputs, shape = tree.flatten(result)
        for path, tensor in zip(tree.paths(shape), outputs, strict=True):
            if not remote_future(tensor) and tensor.nbytes <= _OUTPUT_BYTES:
                self._keep(f"output {f'`{path}` ' if path else ''}{which}", tensor)
        return result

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
        launched = self._job.launched if self._job else {}
        names = {model: model.label if len(launched) > 1 else type(model.module).__name__ for model in launched}
        facts = {
            "steps": [self._of(model) for model in self._order],
            "trained": [names[model] for model in launched if self._steps[model]],
            "frozen": [names[model] for model in launched if not self._steps[model]],
            "arithmetic": self._arithmetic(),
            "chosen": self._chosen_differences(),
            "devices": list(dict.fromkeys(name for each in launched.values() for name in each.pipe.plan.devices)),
        }
        write_text(self._folder / FACTS, json.dumps(facts))
        self._end(0)

    def _arithmetic(self) -> list[str]:
        """The names of the kinds of arithmetic that have run."""
        pipes = [each.pipe for each in self._job.launched.values()] if self._job else []
        workers = [job_of(pipe).driver.workers[name] for pipe in pipes for name in pipe.plan.devices]
        able = [each.device_type == "cuda" and not each.lacks_bf16 for each in workers] or map(has_tf32, self._devices)
        found = {arithmetic_of_the_cpu(), *(TOLERANCES.keys() & set(map(torch_name, self._precisions)))}
        return [*found, *["TF32"] * (any(able) and uses_tf32(model.module for model in self._models))]

    def _chosen_differences(self) -> list[str]:
        """The options of this run that change the training on purpose."""
        found = []
        for model, launched in self._job.launched.items() if self._job else ():
            plan, asked = launched.pipe.plan, job_of(launched.pipe).driver.options
            norms = (each for each in model.module.modules() if each.training and hasattr(each, "running_mean"))
            found += ["microbatch_size"] * (asked.microbatch_size is not None and next(norms, None) is not None)
            found += ["compress"] * any(stage.compress for stage in plan.stages)
        return found

    def other_step(self, optimizer: Optimizer) -> None:
        """Stop a script that has taken its steps with no model found."""
        self._other_steps[id(optimizer)] += 1
        waiting = len(self._watcher.optimizers()) > 1  # A GAN's other half may step first.
        if not self._models and self._other_steps[id(optimizer)] >= self._wanted + waiting:
            self._fail(self._watcher.why_no_model())


def _generators() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]
