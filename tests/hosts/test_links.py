"""Joining and faults between real network stacks."""

import json
import subprocess
import sys

import pytest

from tests.support import testbed
from tests.support.testbed import Host, Testbed

pytestmark = pytest.mark.skipif(bool(testbed.unavailable()), reason=testbed.unavailable() or "")

DRIVER = """
import json, sys
from planner.profiling.links import measure_links
from planner.driver.joining import reachable
from planner.protocol.errors import LostError
from planner.driver.session import Session
from tests.support.toy_job import Toy

def tell(value):
    print(json.dumps(value), flush=True)
    input()

def lose(session):
    try:
        for _ in range(200):
            session.gather({"desk": Toy("sleep", 0.1)})
    except LostError as error:
        session.close()
        return [error.device, error.link]

def open_session():
    return Session.open(sys.argv[1], timeout_s=4, job_module="tests.support.toy_job")

session = open_session()
links = {f"{link.source}>{link.target}": link.model_dump() for link in measure_links(session)}
tell([sorted(session.dialled), links, len({info.machine_id for info in session.workers.values()})])
tell(lose(session))
session = open_session()
tell(session.relayed("desk", "far"))
tell([lose(session), sorted(reachable(sys.argv[1], 1.5))])
tell(list(open_session().workers))
"""


def test_awkward_hosts_join_and_their_faults_are_named():
    hosts = [Host("home"), Host("desk", loopback_name=True, cpus=0.5), Host("far", bits_per_s=100e6, delay_s=0.005)]
    with Testbed(hosts) as bed:
        bed.forbid_calls("desk", "far")
        cluster = bed.start_workers(["desk", "far"])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        driver = bed.popen("home", [sys.executable, "-c", DRIVER, cluster], **pipes)

        def go_on():
            print(file=driver.stdin, flush=True)
            return json.loads(driver.stdout.readline())

        dialled, links, machines = json.loads(driver.stdout.readline())
        assert (dialled, machines) == ([["far", "desk"]], 2)
        for direction in ("desk>far", "far>desk"):
            # Bounds that the shaping sets, whatever the load on this machine.
            assert links[direction]["latency_s"] >= 0.005
            assert links[direction]["bandwidth_bytes_per_s"] < 1.6 * 100e6 / 8

        bed.cut("desk", "far")
        assert go_on() == [None, ["desk", "far"]]
        assert go_on() is True
        bed.mend("desk", "far")
        bed.cut("far")
        assert go_on() == [["far", None], ["desk"]]
        bed.mend("far")
        assert go_on() == ["desk", "far"]
    assert bed.folder.name[:16] not in subprocess.run(["ip", "netns"], capture_output=True, text=True).stdout
