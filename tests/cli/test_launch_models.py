"""`planner launch` on models that do not train, or not yet; on those with adapters; and on those that are dropped."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from planner.cli.launched import with_flags
from planner.frontend.pipeline import Pipeline
from tests.support.launched import write
from tests.support.parity import assert_same

WHERE = "where = lambda model: 'here' if type(next(model.parameters())) is nn.Parameter else 'away'\n"


def beside_plain(launch, body, flags=""):
    """The script leaves what is to be compared in `result`, and in `places` where its weights were."""
    write("torch.manual_seed(0)\nplaces = []\n" + WHERE + body)
    expected = runpy.run_path("train.py", run_name="__main__")["result"]
    ran = launch(None, flags)
    assert ran.status == 0, ran.err
    assert_same(sys.modules["__main__"].result, expected, 1e-5)
    return ran.err, sys.modules["__main__"].places


INFERRING = """
model, helper = Net().eval(), nn.Linear(8, 1)
with torch.inference_mode():
    result = [helper(model(torch.randn(rows, 8))) for rows in (4, 8)]
places += where(model), where(helper)
"""


def test_a_model_that_only_computes_is_parallelized_if_it_is_large_or_named(launch, monkeypatch):
    said, places = beside_plain(launch, INFERRING)
    assert "Nothing was parallelized" in said and places == ["here", "here"]
    assert beside_plain(launch, INFERRING, "--model model") == ("Parallelizing Net, for inference.\n", ["away", "here"])
    monkeypatch.setattr("planner.launch.choice._WORTH_A_CLUSTER", 100)
    assert beside_plain(launch, INFERRING, "--record run")[1] == ["away", "here"]
    assert json.loads(Path("run/plan.json").read_text())["profile"]["mode"] == "inference"


@pytest.mark.parametrize("call", ["model", "model.forward"])
def test_an_evaluation_before_the_first_step_runs_on_the_workers_and_the_script_resumes(launch, call):
    body = f"""
model = Net()
optimizer = torch.optim.AdamW(model.parameters())
first = torch.no_grad()(model)(torch.randn(8, 8))
places.append(where(model))
train(lambda x, _: {call}(x).square().mean(), optimizer)
result = first, torch.no_grad()(model)(torch.ones(4, 8))
"""
    said, places = beside_plain(launch, body, "--checkpoint kept")
    assert said == "Parallelizing Net, for inference.\nNet trains now, and is planned again.\n" and places == ["away"]
    assert "after step 3" in beside_plain(launch, body, "--checkpoint kept")[0]


def test_a_script_resumes_whose_first_call_comes_before_its_optimizer(launch, monkeypatch):
    monkeypatch.setattr("planner.launch.choice._WORTH_A_CLUSTER", 100)
    body = """
model = Net()
model(torch.randn(4, 8)).sum().backward()
(optimizer := torch.optim.AdamW(model.parameters())).step()
train(lambda x, _: model(x).square().mean(), optimizer, STEPS)
result = model.state_dict(), optimizer.state_dict()["state"]
"""
    beside_plain(launch, body.replace("STEPS", "2"), "--checkpoint kept")
    assert "Resuming from" in beside_plain(launch, body.replace("STEPS", "4"), "--checkpoint kept")[0]
    ran = launch(body.replace("train(", "optimizer.step(), train("), "--checkpoint other")
    assert ran.status == 1 and "it steps Net, but does not call it with gradients on" in ran.err


def test_a_model_that_no_plan_holds_for_inference_runs_in_the_script(launch, cluster):
    Path("cluster.json").write_text(json.dumps(cluster(2, memory="4KiB")))
    said, places = beside_plain(launch, INFERRING.replace("Net()", "Net(width=512)"), "--model model --no-split")
    assert said.count("Warning: Net runs in this process after all. No plan") == 1 and places == ["here", "here"]
    assert "forward" not in vars(sys.modules["__main__"].model)


def test_adapters_that_patch_a_frozen_model_train_on_the_workers(launch):
    body = """
class Adapter(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.down, self.up = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
        self.original, layer.forward = layer.forward, self.forward

    def forward(self, x):
        return self.original(x) + self.up(self.down(x))

model = Net().requires_grad_(False)
network = nn.ModuleList([Adapter(model.a), Adapter(model.b), Adapter(model.b)])
optimizer = torch.optim.AdamW(network.parameters())
train(lambda x, _: model(x).square().mean(), optimizer)
places += map(where, (model, *network))
result = network.state_dict(), model.state_dict(), optimizer.state_dict()["state"]
"""
    assert beside_plain(launch, body) == ("Parallelizing Net.\n", ["away"] * 4)


@pytest.mark.parametrize("flags", ["--record run", "--model model"])
def test_the_model_of_each_fold_is_found_and_is_not_kept(launch, flags):
    body = """
import gc, weakref
result = []
def fold():
    model = Net()
    train(lambda x, _: model(x).square().mean(), torch.optim.AdamW(model.parameters()), 2)
    result.append(torch.no_grad()(model)(torch.ones(4, 8)))
    places.append(where(model))
    last = weakref.ref(model)
    del model
    gc.collect()
    places.append(last())
fold(), fold()
"""
    said, places = beside_plain(launch, body, flags)
    assert places == ["away", None] * 2 and "Parallelizing Net-2." in said
    assert "record" not in flags or (Path("run/plan.json").exists() and Path("run/Net-2/plan.json").exists())


def test_each_option_that_a_message_advises_is_a_flag(launch, monkeypatch):
    jobs, make = [], Pipeline.__init__
    monkeypatch.setattr(Pipeline, "__init__", lambda pipe, job, given: jobs.append(job) or make(pipe, job, given))
    save_file({f"{m}.{n}": torch.ones([8] * d) for m in "ab" for n, d in (("weight", 2), ("bias", 1))}, "w.safetensors")
    body = """
        with torch.device("meta"):
            model = Net()
        train(lambda x, _: model(x).mean(), torch.optim.SGD(model.parameters(), 0.0), 1)
    """
    assert "is on the meta device. Pass `--weights` with" in launch(body).err
    ran = launch(None, "--weights w.safetensors --keep-outputs --step-on driver --no-recover --timeout 30")
    assert ran.status == 0 and sys.modules["__main__"].model.a.weight.eq(1).all(), ran.err
    assert (jobs[-1].options.keep_outputs, jobs[-1].options.step_on) == (True, "driver")
    assert not jobs[-1].driver.journal.recovers
    assert "Give workers or driver" in launch(None, "--step-on gpu").err
    advice = (
        'Pass `keep_outputs=True` to `parallelize`, `step_on="driver"`, `split=False`, `use_cache=False`, `timeout`'
    )
    assert (
        with_flags(advice) == "Pass `--keep-outputs`, `--step-on driver`, `--no-split`, `use_cache=False`, `--timeout`"
    )
