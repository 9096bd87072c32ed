import os
import socket
import subprocess
import sys

import pytest

from planner.cli.worker import worker
from planner.driver.session import Session
from planner.errors import ConfigError
from tests.support.toy_job import MODULE, Toy
from tests.support.workers import Worker, is_running


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def test_the_printed_entry_joins_a_cluster_and_sigterm_ends_the_worker(key, tmp_path):
    options = ("--device", "cpu", "--cache-dir", str(tmp_path / "weights"), "--cache-limit", "1MiB")
    with Worker(key, host="::1" if has_ipv6() else "localhost", options=options) as started:
        name, child = started.entry["name"], started.child.pid
        with Session.open({"key": str(key), "devices": [started.entry]}, job_module=MODULE) as session:
            assert session.gather({name: Toy("describe", [])})[name]["cache"] == (str(tmp_path / "weights"), 2**20)
        assert os.getpgid(child) == started.process.pid
        started.process.terminate()
        assert started.process.wait(30) == 0 and not is_running(child)
        assert "Traceback" not in started.log


def test_a_port_in_use_is_not_shared(workers, key):
    with pytest.raises(RuntimeError, match=r"Cannot listen on 127\.0\.0\.1:\d+: address already in use"):
        Worker(key, port=workers[0].port).start()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"listen": "7070"}, "not HOST:PORT"),
        ({"listen": "::1:7070"}, "not HOST:PORT"),
        ({"listen": "localhost:70000"}, "not HOST:PORT"),
        ({"cache_limit": "lots"}, "not a size"),
        ({"allow_import": ["a,b"]}, "names no package"),
    ],
)
def test_mistakes_in_flags_are_plain_errors(key, options, words):
    with pytest.raises(ConfigError, match=words):
        worker(**{"listen": "127.0.0.1:0", "key": key, **options})


def test_the_supervisor_loads_neither_torch_nor_grpc():
    code = "import sys, planner.cli.worker, planner.worker.supervisor; print({'torch', 'grpc'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout == "set()\n"
