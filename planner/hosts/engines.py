"""Reads a task's place in its job from the variables of torchrun or Slurm, and hides those from the script."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from planner.errors import ConfigError

LOOPBACK = "127.0.0.1"
_SLURM_PORTS = range(15000, 29000)
"""Below torchrun's usual ports, Kubernetes' node ports, and those that Linux gives to outgoing connections."""
_PORTS_FOR_EACH_JOB = 10
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""Slurm numbers a batch script and the shell of `salloc` as steps from here on."""
_OF_A_TASK = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|(TORCHELASTIC|PET|PMI|PMIX)_.*"
    r"|OMPI_COMM_WORLD_.*|SLURM_(PROCID|LOCALID|NODEID|GTIDS|NPROCS|NNODES|JOB_NUM_NODES|N?TASKS(_PER_NODE)?|STEP_?ID)"
    r"|SLURM_STEP_(NUM_TASKS|NUM_NODES|TASKS_PER_NODE|NODELIST)"
)


@dataclass(frozen=True)
class EngineTask:
    """One of the processes in which an engine runs the same command."""

    rank: int
    size: int
    host: str = LOOPBACK
    """Where rank 0 is."""
    port: int = 0
    has_store: bool = False
    """Whether `port` is that of torchrun's store, in which rank 0 then publishes its own."""
    one_node: bool = False
    """Whether the engine says that all tasks are on this machine, so that none listens beyond loopback."""
    job: str = ""
    """Tells apart two jobs that were given one port."""


def find_task() -> EngineTask | None:
    """This process as a task, if an engine has started it."""
    # srun may start torchrun. And a batch script may export a RANK, which is then the same in all of srun's tasks.
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return _from_torch_variables()
    in_step = _slurm_task()
    if (in_step is None or in_step.size == 1) and os.environ.keys() >= {"RANK", "WORLD_SIZE"}:
        return _from_torch_variables()
    return in_step


def allocated_nodes() -> int:
    """The number of nodes of the Slurm job in which this process is, or 0."""
    return _number("SLURM_JOB_NUM_NODES") if "SLURM_JOB_NUM_NODES" in os.environ else 0


def hide_variables() -> None:
    """Remove the variables by which accelerate, Lightning or a script would take this process for one of several."""
    for name in list(filter(_OF_A_TASK.fullmatch, os.environ)):
        del os.environ[name]


def _text(name: str) -> str:
    if not (value := os.environ.get(name, "").strip()):
        raise ConfigError(f"This is one of several tasks, but {name} is not set. Set it, or use torchrun or srun.")
    return value


def _number(name: str, within: range = range(2**32)) -> int:
    if not (value := _text(name)).isdecimal() or int(value) not in within:
        raise ConfigError(f"{name} cannot be {value!r}. Set it to a number from {within[0]} to {within[-1]}.")
    return int(value)


def _from_torch_variables() -> EngineTask | None:
    if os.environ.get("RANK") == "-1":  # By convention, a process that is not distributed.
        return None
    if (size := _number("WORLD_SIZE", range(1, 2**32))) == 1:
        return EngineTask(0, 1)
    one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    return EngineTask(
        rank=_number("RANK", range(size)),
        size=size,
        host=_text("MASTER_ADDR").strip("[]"),
        port=_number("MASTER_PORT", range(1, 2**16)),
        has_store=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        one_node=one_node,
    )


def _slurm_task() -> EngineTask | None:
    if not os.environ.keys() >= {"SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"}:
        return None
    if (step := _number("SLURM_STEP_ID")) >= _FIRST_SPECIAL_STEP or _is_typed_in_a_step():
        return None
    if (size := _number("SLURM_STEP_NUM_TASKS", range(1, 2**32))) == 1:
        return EngineTask(0, 1)
    job = _number("SLURM_JOB_ID")
    usual_port = _SLURM_PORTS[(job * _PORTS_FOR_EACH_JOB + step) % len(_SLURM_PORTS)]
    return EngineTask(
        rank=_number("SLURM_PROCID", range(size)),
        size=size,
        host=os.environ.get("MASTER_ADDR", "").strip(" []") or _first_node(_text("SLURM_STEP_NODELIST")),
        port=_number("MASTER_PORT", range(1, 2**16)) if os.environ.get("MASTER_PORT") else usual_port,
        one_node=os.environ.get("SLURM_STEP_NUM_NODES") == "1",
        job=f"{job}.{step}",
    )


def _is_typed_in_a_step() -> bool:
    """Whether this was started from the shell of `srun --pty bash`, whose other tasks do not run the command."""
    has_terminal = "SLURM_PTY_PORT" in os.environ and any(map(os.isatty, (0, 1, 2)))
    return has_terminal and os.environ.get("SLURM_TASK_PID") != str(os.getpid())


def _first_node(nodes: str) -> str:
    """The first name in a list such as `rack[2-3]n[07-09,12],gpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
