"""Training across unequal hosts, each with a network stack of its own."""

import json
import sys

import pytest

from tests.support import testbed
from tests.support.testbed import Host, Testbed

pytestmark = pytest.mark.skipif(bool(testbed.unavailable()), reason=testbed.unavailable() or "")

TRAIN = """
import copy, json, sys
import torch
from torch import nn
import planner

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 16)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4))
        self.head = nn.Linear(16, 32, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, labels):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())

def train(model, optimizer):
    for tokens, labels in batches:
        optimizer.zero_grad()
        model(tokens, labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

torch.set_num_threads(1)
torch.manual_seed(0)
batches = torch.randint(32, (5, 2, 8, 6))
model = Model().double()
plain = copy.deepcopy(model)
train(plain, torch.optim.AdamW(plain.parameters(), lr=0.01))

optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
with planner.parallelize(model, optimizer, sys.argv[1], stages=4, microbatch_size=2, recover=False) as pipe:
    train(model, optimizer)
    stages = [stage.devices for stage in pipe.plan.stages]
torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-9)
print(json.dumps(stages))
"""


def test_four_awkward_hosts_train_as_plain_pytorch_does():
    hosts = [
        Host("desk", bits_per_s=1e9, loopback_name=True),
        Host("tower", bits_per_s=1e9, cpus=1),
        Host("orin", bits_per_s=200e6, cpus=0.5),
        Host("xavier", bits_per_s=100e6, delay_s=0.001, cpus=0.5),
    ]
    with Testbed(hosts) as bed:
        bed.forbid_calls("tower", "orin")
        stages = json.loads(bed.run("desk", [sys.executable, "-c", TRAIN, bed.start_workers()]))
    assert sorted(stages) == [["desk"], ["orin"], ["tower"], ["xavier"]]
