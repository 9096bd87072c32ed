import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_OFFLINE"] = "1"
pytest.register_assert_rewrite("tests.libraries.runs")


@pytest.fixture(scope="session")
def workers(key):
    """Two listening workers that may import the libraries."""
    from tests.support import device
    from tests.support.workers import Worker, revive

    allowed = [word for package in ("bitsandbytes", "trl") for word in ("--allow-import", package)]
    started = [Worker(key, options=[*allowed, *device.of_worker(index)]) for index in range(2)]
    try:
        revive(started)
        yield started
    finally:
        for worker in started:
            worker.kill()


@pytest.fixture(scope="session")
def machines(workers):
    from tests.support.workers import cluster_of

    return cluster_of(workers) | {"default_link": {"bandwidth": "1Gbit/s", "latency": "0.1ms"}}
