"""A declared `memory` binds a worker on a card that has much more."""

import json

import pytest

from tests.support.emulated_gpu import peaks

SCRIPT = """
import json, os, planner, torch
from tests.support import fat_head

def train(cluster=None):
    model = fat_head.FatHead()
    optimizer = torch.optim.AdamW(model.adapter.parameters())
    if cluster is None:
        return fat_head.loop(model, optimizer)
    with planner.parallelize(model, optimizer, cluster) as pipe:
        losses = fat_head.loop(model, optimizer)
        pipe.save("saved"), pipe.load("saved")
        return losses

print(json.dumps([os.getpid(), train(), train({"devices": [{"name": "gpu", "device": "cuda:0", "memory": "90MiB"}]})]))
"""


def test_in_profiling_proving_loading_snapshots_and_training(machine, python_on):

    env = machine("8.6:2048")
    driver, plain, found = json.loads(python_on(env, "-c", SCRIPT).splitlines()[-1])
    assert found == pytest.approx(plain, rel=1e-4)
    [[peak_bytes]] = [own for pid, own in peaks(env).items() if pid != driver and any(own)]
    assert 50 * 2**20 < peak_bytes <= 90 * 2**20 + 2**12
