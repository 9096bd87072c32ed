"""Workers that the driver starts itself."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import planner
from planner.errors import WorkerError
from planner.protocol.errors import LostError
from tests.support.tiny import Custom, numbers
from tests.support.toy_job import Toy
from tests.support.workers import ROOT, is_running, until

SCRIPT = """
import json, sys, torch
sys.path.insert(0, sys.argv[1])
from planner.driver.session import Session
from tests.support.toy_job import Toy

session = Session.open({"devices": [{"name": "a"}]}, job_module="tests.support.toy_job")
session.gather({"a": Toy("say", "noise")})
for batch in torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"):
    assert session.gather({"a": Toy("echo", batch)})["a"] == batch
try:
    print(session.workers["a"].pid, flush=True)
    session.gather({"a": Toy("compute", 1.5)})
except KeyboardInterrupt:
    session.abort()
session.post("a", Toy("hold_interpreter_lock", 600))
print(json.dumps("alive"), flush=True)
input()
"""


def test_a_script_with_no_guard_forks_survives_ctrl_c_and_takes_its_worker_along_when_killed(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "train.py", str(ROOT)]
    with subprocess.Popen(command, cwd=tmp_path, text=True, start_new_session=True, **pipes) as driver:
        try:
            pid = int(driver.stdout.readline())
            os.killpg(driver.pid, signal.SIGINT)
            assert json.loads(driver.stdout.readline()) == "alive" and is_running(pid)
        finally:
            driver.kill()
        until(lambda: not is_running(pid), what="the worker to die")
        assert (driver.stdout.read(), driver.stderr.read()) == ("", "noise\n")


SUSPENDED = """
import os, signal
from planner.driver.session import Session
from tests.support.toy_job import Toy

session = Session.open({"devices": [{"name": "a"}]}, timeout_s=1.5, job_module="tests.support.toy_job")
reply = session.request("a", Toy("echo", session.workers["a"].pid))
os.kill(os.getpid(), signal.SIGSTOP)
session.wait({0: reply})
print(session.gather({"a": Toy("echo", reply.value)})["a"])
"""


def test_a_suspended_driver_blames_nobody_and_its_exit_closes_the_session():
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", SUSPENDED], cwd=ROOT, text=True, **pipes) as driver:
        try:
            until(lambda: psutil.Process(driver.pid).status() == psutil.STATUS_STOPPED, 120)
            time.sleep(2)
            driver.send_signal(signal.SIGCONT)
            output, errors = driver.communicate(timeout=60)
        finally:
            driver.kill()
    assert (driver.returncode, errors) == (0, "") and not is_running(int(output))


def test_local_workers_join_remote_ones_from_behind_loopback(open_session, cluster):
    mixed = cluster(1)
    mixed["devices"] += [{"name": "a"}, {"name": "b", "threads": 3}]
    session = open_session(mixed)
    assert session.dialled == {("a", "w0"), ("b", "w0"), ("a", "b")}
    assert [info.local for info in session.workers.values()] == [False, True, True]
    seen = session.gather({"b": Toy("describe", ["anything"])})["b"]
    assert (seen["threads"], seen["may_import"], seen["cache"][0]) == (3, [True], None)
    session.post("w0", Toy("send", ("a", ("x",), 1)))
    assert session.gather({"a": Toy("receive", ("w0", ("x",)))}) == {"a": 1}

    first, second = (psutil.Process(session.workers[name].pid) for name in "ab")
    listening = {entry.laddr.ip for entry in first.net_connections() if entry.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
    second.kill()
    with pytest.raises(LostError, match="signal 9") as caught:
        session.gather({"a": Toy("receive", ("b", ("never",)))})
    assert caught.value.device == "b"
    session.close()
    assert not first.is_running()


def test_workers_start_during_the_capture_and_stop_if_it_fails(monkeypatch):
    monkeypatch.setattr("planner.protocol.process.subprocess", subprocess)  # A fork would need a server, which stays.
    before = {child.pid for child in psutil.Process().children()}

    def started():
        return {child.pid for child in psutil.Process().children()} - before

    def forward(self, x):
        until(started, what="the worker to start")
        raise KeyboardInterrupt

    model = Custom(forward)
    with planner.parallelize(model, cluster={"devices": [{"name": "a"}]}):
        with pytest.raises(KeyboardInterrupt):
            model(numbers(4, 4))
        assert not started()


def test_a_local_worker_that_cannot_start_says_why(open_session):
    with pytest.raises(WorkerError, match=r"a cannot start\. There is no cuda:99"):
        open_session({"devices": [{"name": "a", "device": "cuda:99"}]})
