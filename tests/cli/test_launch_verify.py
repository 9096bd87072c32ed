"""`planner launch --verify`."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from planner.cli import launch as command
from planner.cli import launched
from planner.driver import call_queue
from planner.launch.recording import FACTS, step_file
from planner.launch.verdict import compare_runs
from planner.program import optimizers
from planner.program.settings import apply_settings, current_settings
from planner.protocol.job_messages import CommitGradients
from tests.support.launched import GAN

UNSEEDED = """
import atexit, numpy
class Noisy(Net):
    def forward(self, x):
        x = super().forward(x + torch.randn_like(x))[:, None]
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)

model = Noisy(dropout=0.5)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
data = torch.tensor(numpy.random.default_rng().normal(size=(40, 8))).float()
"""


def test_verify_passes_an_unseeded_script_with_dropout_and_stops_it_for_good(launch):
    body = """
atexit.register(torch.save, 0, "result.pt")
try:
    for x in torch.utils.data.DataLoader(data, batch_size=4, shuffle=True, num_workers=1):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
finally:
    torch.save(0, "result.pt")
"""
    ran = launch(UNSEEDED + body, "--verify 2")
    assert ran.status == 0 and "Verified: Noisy trains on w" in ran.out and "20 tensors of 2 steps" in ran.out
    assert not Path("result.pt").exists()


@pytest.mark.skipif(os.system("unshare -Urm true 2>/dev/null") != 0, reason="it needs namespaces")
def test_verify_keeps_the_working_folder_from_other_programs_too(launch):
    Path("best.pt").write_text("mine")
    body = """
import os
assert os.system("test ! -e new && echo theirs > best.pt && touch new") == 0 and open("best.pt").read() == "theirs\\n"
train(lambda x, _: model(x).square().mean(), optimizer)
"""
    assert launch(UNSEEDED + body, "--verify 1").status == 0
    assert (Path("best.pt").read_text(), Path("new").exists()) == ("mine", False)


class Stopped(SystemExit):
    pass


@pytest.fixture
def verify(launch, monkeypatch):
    """`--verify 2`, with both runs in this process."""

    def run(arguments, **_):
        settings = json.loads(arguments[-1])
        del settings["path"]

        def stop(status):
            raise Stopped

        with mock.patch.object(launched, "_stop", stop), pytest.raises(Stopped):
            launched.trace_run(**settings)

    monkeypatch.setattr(command, "subprocess", mock.Mock(run=run))
    return lambda body: launch(
        "model = Net()\noptimizer = torch.optim.AdamW(model.parameters(), 1e-4)\n" + body, "--verify 2"
    )


def test_verify_names_the_tensor_of_a_planted_fault(verify):
    body, commit, describe = (
        "train(lambda x, _: model(x).square().mean(), optimizer)",
        CommitGradients.__init__,
        optimizers.describe,
    )

    def eager(self, scale, keys):
        commit(self, scale * (1.01 if sys._getframe(1).f_globals is vars(call_queue) else 1), keys)

    with mock.patch.object(CommitGradients, "__init__", eager):
        ran = verify(body)
    assert ran.status == 1 and "differ in step 1: gradient of a.bias differs by 1.00%" in ran.out
    assert "likely cause lies in the loss or the backward" in ran.out

    def hasty(optimizer, key_of):
        with mock.patch.dict(optimizer.param_groups[0], lr=1.1e-4):
            return describe(optimizer, key_of)

    with mock.patch.object(optimizers, "describe", hasty):
        ran = verify(body)
    assert ran.status == 1 and "differ in step 1: the update of a.bias differs" in ran.out
    assert "likely cause is the optimizer" in ran.out


def test_the_tolerance_is_that_of_the_arithmetic_that_ran(verify):
    train, settings = "train(lambda x, _: model(x).float().square().mean(), optimizer)", current_settings()
    try:
        assert "rounding in float32 (0.2%" in verify(f"torch.backends.cuda.matmul.allow_tf32 = True\n{train}").out
    finally:
        apply_settings(settings)
    assert "rounding in bfloat16" in verify(f"with torch.autocast('cpu'): {train}").out


def test_in_bf16_a_fault_of_some_percent_shows_and_much_rounding_is_measured(verify):
    train, commit = "train(lambda x, _: model(x).float().square().mean(), optimizer)", CommitGradients.__init__

    def eager(self, scale, keys):
        commit(self, scale * (1.05 if sys._getframe(1).f_globals is vars(call_queue) else 1), keys)

    with mock.patch.object(CommitGradients, "__init__", eager):
        ran = verify(f"with torch.autocast('cpu'): {train}")
    assert ran.status == 1 and "differ in step 1: gradient of" in ran.out and "The float32 run" in ran.err


def test_a_tensor_may_differ_as_far_as_a_run_in_float32_shows_it_to_round(tmp_path):
    def write(run, gradient):
        (folder := tmp_path / run).mkdir(exist_ok=True)
        facts = {"arithmetic": ["bfloat16"], "steps": [""], "trained": ["Net"], "frozen": [], "chosen": []}
        (folder / FACTS).write_text(json.dumps(facts | {"devices": ["w0"]}))
        for step, values in enumerate([{"weight w": 1.0}, {"weight w": 0.9, "gradient of w": gradient}]):
            save_file({name: torch.full((4,), value) for name, value in values.items()}, step_file(folder, step))
        return folder

    runs = write("plain", 1.0), write("pipelined", 1.05)
    assert compare_runs(*runs).may_be_rounding and not compare_runs(*runs).same
    assert [compare_runs(*runs, write("wide", gradient)).same for gradient in (1.005, 1.02)] == [False, True]


def test_a_running_mean_may_follow_a_bias_that_adam_moves_by_rounding_and_no_further(tmp_path):
    def verdict(shift):
        for run, sign in (("plain", 0.0), ("pipelined", 1.0)):
            (folder := tmp_path / run).mkdir(exist_ok=True)
            facts = {"arithmetic": ["float32"], "steps": ["", ""], "trained": ["Net"], "frozen": [], "chosen": []}
            (folder / FACTS).write_text(json.dumps(facts | {"devices": ["w0"]}))
            for step in range(3):
                values = {"weight bias": sign * 1e-3 * step, "weight scale": 1.0 - 1e-3 * step}
                if step:
                    values |= {"gradient of bias": 1e-9 * (1 - 2 * sign), "gradient of scale": 1.0}
                    values["buffer norm.running_mean"] = 0.01 + sign * shift * (step - 1)
                save_file({name: torch.full((4,), value) for name, value in values.items()}, step_file(folder, step))
        return compare_runs(tmp_path / "plain", tmp_path / "pipelined")

    assert verdict(1e-4).same
    assert "step 2: buffer norm.running_mean differs" in verdict(2e-3).text


def test_verify_follows_both_nets_of_a_gan(verify):
    body, describe = "del model, optimizer" + GAN, optimizers.describe
    ran = verify(body)
    assert ran.status == 0 and "Verified: critic and maker train on w" in ran.out and "of 6 steps" in ran.out

    def hasty(optimizer, key_of):
        faulty = len(optimizer.param_groups[0]["params"]) == 4
        with mock.patch.dict(optimizer.param_groups[0], lr=1.1e-3 if faulty else 1e-3):
            return describe(optimizer, key_of)

    with mock.patch.object(optimizers, "describe", hasty):
        ran = verify(body)
    assert ran.status == 1 and "differ in step 1 in maker: the update of a.bias in maker differs" in ran.out


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("", "Nothing was verified. The script called no module"),
        ("train(lambda x, _: model(x).sum(), optimizer, 1)", "ended after 1 of 2 steps"),
        ("train(lambda x, _: model(x).sum() * torch.nan, optimizer)", "is zero or not finite"),
        ("train(lambda x, _: model.a.weight.sum(), optimizer)\nopen('result.pt', 'w')", "Nothing was verified"),
        ("del optimizer\nmodel(torch.ones(8)).sum().backward()\nopen('result.pt', 'w')", "no torch.optim optimizer"),
        ("model.dropout = nn.RReLU()\ntrain(lambda x, _: model(x).sum(), optimizer)", "cannot take out"),
    ],
)
def test_verify_does_not_pass_by_comparing_nothing(verify, body, cause):
    ran = verify(body)
    assert ran.status == 1 and cause in ran.err + ran.out and not Path("result.pt").exists()
