import gc
import os
import shutil
import signal
import sys
import tempfile

import pytest
import torch

from planner.profiling import links
from tests.support import device, tiny, warm
from tests.support.parity import compare
from tests.support.workers import Worker, cluster_of, revive


def pytest_configure(config):
    os.environ.pop("COLUMNS", None)  # readline sets it for the processes that xdist starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    warm.use_for_workers()
    folder = os.environ["PLANNER_CACHE_DIR"] = tempfile.mkdtemp(prefix="planner-cache-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_finish():
    torch.set_num_threads(1)  # Idle threads spin, and take the cores from the workers.
    gc.set_threshold(20_000)  # A capture makes objects by the million.
    gc.freeze()  # The libraries are loaded, and each full collection would walk them.


@pytest.fixture(scope="session")
def key(tmp_path_factory):
    from planner.protocol.credentials import Credentials

    path = tmp_path_factory.mktemp("key") / "cluster.key"
    Credentials.generate().save(path)
    return path


@pytest.fixture(scope="session")
def workers(key):
    """Three listening workers, shared by all tests. A test may kill or freeze them."""
    started = [Worker(key, options=device.of_worker(index)) for index in range(3)]
    try:
        revive(started)
        yield started
    finally:
        for worker in started:
            worker.kill()


@pytest.fixture(scope="session")
def _measured_links():
    return {}


@pytest.fixture(autouse=True)
def _share_workers(request, monkeypatch, _measured_links):
    """Have the shared workers running, and measure each link among them once."""
    if "workers" not in request.fixturenames:
        return
    revive(workers := request.getfixturevalue("workers"))
    shared, measure = {None, *(worker.address for worker in workers)}, links._figures

    def figures(session, *ends):
        way = tuple(end and session.cluster.device(end).address for end in ends)
        if session.backends or not shared.issuperset(way) or way.count(None) > ends.count(None):
            return measure(session, *ends)
        if way not in _measured_links:
            _measured_links[way] = measure(session, *ends)
        return _measured_links[way]

    if not request.node.get_closest_marker("measures_links"):
        monkeypatch.setattr(links, "_figures", figures)


@pytest.fixture(autouse=True)
def _forget_accelerate():
    """It keeps its device and precision for the whole process, and refuses others."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
        os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.fixture(scope="session")
def cluster(workers):
    """`cluster(n, **device_fields)` is a cluster of the first n workers, named w0, w1 and w2."""

    def make(n=3, **device_fields):
        revive(workers[:n])
        return cluster_of(workers[:n], **device_fields)

    return make


@pytest.fixture
def open_session():
    from planner.driver.session import Session
    from tests.support.toy_job import MODULE

    sessions = []

    def make(cluster, **options):
        sessions.append(Session.open(cluster, **{"job_module": MODULE, **options}))
        return sessions[-1]

    yield make
    for session in sessions:
        session.close()


@pytest.fixture(scope="session")
def chain_plan(cluster):
    return tiny.language_plan(cluster())


@pytest.fixture
def same(cluster, chain_plan):
    """Compare a loop over the small language model, on three stages, with plain PyTorch."""
    usual = {"plan": chain_plan, "on_driver": "unused"}
    return lambda loop, **options: compare(tiny.language(), loop, cluster(), **usual | options)
