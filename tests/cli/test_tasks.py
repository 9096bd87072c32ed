"""`planner launch` as a task of an engine: its variables, the division of devices, and how tasks meet and end."""

import json
import os
import signal
import socket
import tempfile
from dataclasses import replace
from unittest import mock

import psutil
import pytest

from planner.cli.tasks import _new_folder
from planner.errors import ConfigError
from planner.hosts import engines, rendezvous
from planner.hosts.engines import EngineTask
from planner.hosts.rendezvous import Coordinator, WorkerTask
from planner.hosts.task_devices import TaskResources, cpu_threads, share_out
from planner.protocol.credentials import Credentials
from planner.protocol.timeouts import in_thread
from planner.spec.cluster import Cluster
from tests.support.tasks import free_port, launched_tasks
from tests.support.workers import is_running, until

TORCH = "RANK=1 WORLD_SIZE=3 MASTER_ADDR=desk MASTER_PORT=29500"
TORCHRUN = f"{TORCH} LOCAL_RANK=0 TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True"
BATCH = "SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=2 SLURM_NTASKS=4 SLURM_PROCID=0"
SRUN = f"{BATCH} SLURM_PROCID=2 SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=r[2-3]n[07-09,12],gpu1"


@pytest.fixture
def variables():
    """`variables("A=1 B=2")` sets those. They, and the handlers that `launch` installs, last until the test ends."""
    with mock.patch.dict(os.environ):
        yield lambda text: os.environ.update(each.split("=") for each in text.split())
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_DFL)


@pytest.mark.parametrize(
    ("given", "task"),
    [
        ("", None),
        ("RANK=-1 WORLD_SIZE=1", None),
        (BATCH, None),
        (f"{SRUN} SLURM_STEP_ID=4294967290", None),
        ("RANK=0 WORLD_SIZE=1", EngineTask(0, 1)),
        (TORCH, EngineTask(1, 3, "desk", 29500)),
        (f"{SRUN} {TORCHRUN} LOCAL_WORLD_SIZE=3", EngineTask(1, 3, "desk", 29500, has_store=True, one_node=True)),
        (SRUN, EngineTask(2, 4, "r2n07", 15071, job="7.1")),
        (f"{SRUN} {TORCH}", EngineTask(2, 4, "desk", 29500, job="7.1")),
    ],
)
def test_a_task_is_found_from_its_engines_variables(variables, given, task):
    variables(given)
    assert engines.find_task() == task


def test_the_shell_of_an_interactive_step_is_no_task(variables, monkeypatch):
    variables(f"{SRUN} SLURM_PTY_PORT=4000 SLURM_TASK_PID={os.getppid()}")
    monkeypatch.setattr(os, "isatty", lambda _: False)
    assert engines.find_task().rank == 2
    monkeypatch.setattr(os, "isatty", lambda _: True)
    assert engines.find_task() is None


@pytest.mark.parametrize(
    ("given", "flags", "words"),
    [
        (TORCHRUN, "", "one of 3 tasks, each of which would run the script"),
        (SRUN, "--cluster c.json", "--key cluster.key in place of --cluster"),
        (SRUN, "--key k --cluster c.json", "Leave one of the two out"),
        (BATCH, "--key k", "has 2 nodes, but srun did not start this command"),
        (TORCHRUN, "--key k", "Cannot read the key k"),
        (f"{TORCHRUN} RANK=0", "--key k", "Cannot read the key k"),
        (f"{TORCH} RANK=3", "--key k", "RANK cannot be '3'. Set it to a number from 0 to 2."),
        ("RANK=1 WORLD_SIZE=2", "--key k", "MASTER_ADDR is not set"),
        (TORCH, "--key k --allow-import a-b", "names no package"),
    ],
)
def test_what_cannot_work_is_refused_at_once(planner, variables, given, flags, words):
    variables(given)
    result = planner(f"launch {flags} train.py")
    assert result.status == 1 and words in result.err


@pytest.mark.parametrize("with_key", [False, True])
def test_a_single_task_is_an_ordinary_process(launch, variables, key, with_key):
    variables(f"{SRUN} {TORCHRUN} RANK=0 WORLD_SIZE=1 PMI_SIZE=4")
    result = launch("import os; print(*os.environ)", flags=f"--key {key}" * with_key)
    assert result.status == 0 and ("cluster.json is not used" in result.err) == with_key
    of_engines = ("SLURM", "RANK", "LOCAL_RANK", "WORLD", "MASTER", "TORCHELASTIC", "PMI")
    assert [name for name in result.out.split() if name.startswith(of_engines)] == ["SLURM_JOB_ID"]


def test_the_folder_of_a_killed_job_is_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    running = _new_folder()
    with mock.patch.object(os, "getpid", return_value=2**22 + 1):  # Above every process's.
        _new_folder()
    assert {_new_folder(), running} == set(tmp_path.iterdir())


def resources(node, *cards, affinity=(0, 1, 2, 3)):
    seen = {f"{node}{card}": f"cuda:{index}" for index, card in enumerate(cards)}
    return TaskResources(machine_id=node, cards=seen, cores=len(affinity), affinity=affinity)


@pytest.mark.parametrize(
    ("tasks", "devices"),
    [
        ([resources("a", 0, 1), resources("b", 0), resources("c")], ["cuda:0 cuda:1", "cuda:0", "cpu"]),
        ([resources("a", 0, 1, 2)] * 2, ["cuda:0 cuda:2", "cuda:1"]),
        ([resources("a", 0), resources("a", 1)], ["cuda:0", "cuda:0"]),
        ([resources("a", 0, 1), resources("a", 1, 0)], ["cuda:0", "cuda:0"]),
        ([resources("a", 0, 1), resources("a", 0)], ["cuda:1", "cuda:0"]),
        ([resources("a", 0), resources("a", 0), resources("a")], ["cuda:0", "", ""]),
    ],
)
def test_each_card_goes_to_one_task(tasks, devices):
    assert [" ".join(each) for each in share_out(dict(enumerate(tasks))).values()] == devices


def test_tasks_divide_the_cores_that_they_share():
    tasks = [resources("a"), resources("a"), resources("a", affinity=(4, 5, 6)), resources("b")]
    assert [cpu_threads(task, tasks) for task in tasks] == [2, 2, 3, 4]


@pytest.fixture
def meeting(key, tmp_path, monkeypatch):
    """`meeting(size, timeout_s)` gives rank 0's side and rank 1's task. Workers only report a port."""
    ports, coordinators = iter(range(7000, 8000)), []
    monkeypatch.setattr(rendezvous, "supervise", lambda settings, on_ready: on_ready(next(ports), settings.device))
    monkeypatch.setattr(rendezvous, "own_resources", lambda: resources("a"))
    monkeypatch.setattr(rendezvous, "_FAREWELL_S", 0.5)
    monkeypatch.setattr(socket, "gethostname", lambda: "desk.lan")

    def make(size, timeout_s=60):
        task = EngineTask(0, size, port=free_port(), one_node=True)
        coordinators.append(Coordinator(task, Credentials.load(key), key, tmp_path / "tasks.json", timeout_s))
        return coordinators[-1], replace(task, rank=1)

    yield make
    for coordinator in coordinators:
        coordinator.close(0)


def test_only_the_jobs_own_tasks_join_and_the_missing_are_named(meeting, key):
    (coordinator, task), credentials = meeting(3, timeout_s=1), Credentials.load(key)
    with pytest.raises(ConfigError, match="holds another key"):
        WorkerTask(task, Credentials.generate(), 60)
    for other in (replace(task, job="8.0"), replace(task, size=2)):
        with pytest.raises(ConfigError, match="belongs to another job"):
            WorkerTask(other, credentials, 60)
    status = in_thread("task", WorkerTask(task, credentials, 60).serve, [])
    with pytest.raises(ConfigError, match="another task has rank 1"):
        WorkerTask(task, credentials, 60)
    with pytest.raises(ConfigError, match=f"rank 2 of 3 did not join.*{credentials.fingerprint}"):
        coordinator.gather(print)
    coordinator.close(1)
    assert status.result(30) == 1
    with pytest.raises(ConfigError, match=r"did not answer rank 1 within 0\.2 s"):
        WorkerTask(task, credentials, 0.2)


def test_a_worker_that_cannot_start_ends_the_job(meeting, key, monkeypatch):
    coordinator, task = meeting(2)
    monkeypatch.setattr(rendezvous, "supervise", mock.Mock(side_effect=ConfigError("There is no cuda:0.")))
    in_thread("task", WorkerTask(task, Credentials.load(key), 60).serve, [])
    with pytest.raises(ConfigError, match=r"A worker of rank 1 on desk cannot start\. There is no cuda:0"):
        coordinator.gather(print)


def test_a_restarted_task_is_added_to_the_clusters_file(meeting, key, tmp_path):
    (coordinator, task), credentials = meeting(2), Credentials.load(key)
    in_thread("task", (first := WorkerTask(task, credentials, 60)).serve, [])
    assert coordinator.gather(print) == ["desk-0", "desk-1"]
    with pytest.raises(ConfigError, match="another task has rank 1"):
        WorkerTask(task, credentials, 60)
    first.leave()
    until(lambda: coordinator._members[1].is_gone)
    status = in_thread("task", WorkerTask(task, credentials, 60).serve, [])
    devices = until(lambda: len(found := Cluster.load(tmp_path / "tasks.json").devices) == 3 and found)
    assert [(each.name, each.address, each.threads) for each in devices] == [
        ("desk-0", None, 2),
        ("desk-1", "127.0.0.1:7000", 2),
        ("desk-2", "127.0.0.1:7001", 2),
    ]
    coordinator.close(0)
    assert status.result(30) == 0


@pytest.mark.parametrize(
    ("ending", "statuses"),
    [
        ("sys.exit(3)", [3, 3]),
        ("os.kill(os.getpid(), signal.SIGKILL)", [-signal.SIGKILL, 1]),
        ("[os.killpg(pid, signal.SIGUSR1) for pid in json.load(open('tasks'))]", [-signal.SIGTERM, 143]),
    ],
)
def test_all_tasks_and_workers_end_with_the_script(tmp_path, key, ending, statuses):
    wait = "print('begun', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.02)"
    (tmp_path / "train.py").write_text(f"import json, os, signal, sys, time\n{wait}\n{ending}")
    with launched_tasks(tmp_path, 2, f"--key {key} train.py") as tasks:
        until(lambda: "begun" in (tmp_path / "rank-0").read_text(), 120, "the script")
        [worker] = psutil.Process(tasks[1].pid).children()
        (tmp_path / "tasks").write_text(json.dumps([task.pid for task in reversed(tasks)]))
        (tmp_path / "go").touch()
        assert [task.wait(60) for task in tasks] == statuses
    until(lambda: not is_running(worker.pid), what="the worker to end")
    assert ("Rank 0 has gone" in (tmp_path / "rank-1").read_text()) == ("SIGKILL" in ending)
