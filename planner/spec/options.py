"""What a user may ask of the solver."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, ValidationError
from typing_extensions import Annotated

from planner.errors import ConfigError
from planner.spec.cluster import no_flag
from planner.spec.compression import Compression
from planner.spec.files import Record
from planner.spec.mistakes import suggest


def _text_keys(value: object) -> object:
    # JSON has no integer keys, so an index is kept as text and a stored plan reads back equal.
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else value


def _several(value: object) -> object:
    return (value,) if isinstance(value, str) else value


Count = Annotated[int, Field(gt=0), BeforeValidator(no_flag)]
Objective = Literal["step", "bottleneck"]
ScheduleName = Literal["1f1b", "gpipe"]
Backend = Literal["ortools", "cbc", "gurobi", "cplex", "pulp"]

_WANTED = {
    "stages": "a whole number from 1",
    "stages_per_device": "a whole number from 1",
    "calls_per_step": "a whole number from 1",
    "microbatch_size": "a whole number from 1",
    "kept_size": "a whole number from 1",
    "schedule": "'1f1b' or 'gpipe'",
    "max_replicas": "a whole number from 1",
    "use_all_devices": "True or False",
    "objective": "'step' or 'bottleneck'",
    "time_limit": "a number of seconds above 0",
    "solver": "'ortools', 'cbc', 'gurobi' or 'cplex'",
    "pin": "a dict from a layer's name or index to a device's name, such as {'lm_head': 'desk'}",
    "exclude": "a list of device names",
    "recompute": "True or False",
    "defer": "True or False",
    "compress": "'bf16' or 'int8'",
    "chunk_loss": "True or False",
    "split": "True or False",
    "offload": "True or False",
}


class Options(Record):
    """Hard constraints and settings of the search. None leaves a choice to the solver."""

    stages: Count | None = None
    """Exactly this many."""
    stages_per_device: Count | None = None
    """The most stages on one device."""
    calls_per_step: Count | None = None
    """The calls whose gradients add up to one step, in place of the profile's."""
    microbatch_size: Count | None = None
    """The rows that a device runs at a time. Only the user sets it. Below the batch size, BatchNorm sees
    micro-batches."""
    kept_size: Count | None = None
    """The micro-batch size that a running job asks for when it solves again. It is no consent."""
    schedule: ScheduleName | None = None
    max_replicas: Count | None = None
    use_all_devices: bool = False
    objective: Objective = "step"
    time_limit: PositiveFloat = 30
    """Seconds."""
    solver: Backend = "ortools"
    """All but `ortools` go through PuLP; `pulp` is another name for `cbc`."""
    pin: Annotated[dict[str, str], BeforeValidator(_text_keys)] = Field(default_factory=dict)
    """From a layer's name, a module prefix or an index to the device that alone runs it."""
    exclude: Annotated[tuple[str, ...], BeforeValidator(_several)] = ()
    recompute: bool | None = None
    defer: bool = True
    """Whether a stage may leave its weights' gradients for later."""
    compress: Compression | None = None
    """Allows this loss of precision at the cuts where it saves time."""
    chunk_loss: bool | None = None
    """Whether the head and its loss run in chunks of the vocabulary."""
    split: bool | None = None
    """Whether the largest matrices are split into shards, which different devices may hold."""
    offload: bool | None = None
    """Whether frozen weights, optimizer state and the inputs of recomputed layers are kept off the devices."""

    @classmethod
    def of(cls, **options: Any) -> Options:
        """Check keyword arguments. One that is None takes its default."""
        for name in options:
            if name not in cls.model_fields:
                raise ConfigError(f"There is no option {name!r}. {suggest(name, cls.model_fields)}")
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            raise ConfigError(f"The option {name} cannot be {options[name]!r}. Give {_WANTED[name]}.") from None
