"""`planner launch --checkpoint` and `--from-weights`."""

import re
import runpy
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from planner.driver.checkpoint import Checkpoint
from planner.driver.dispatch import Dispatcher
from planner.driver.piece_dispatch import PieceDispatcher
from planner.launch.appends import appending_once
from tests.support import stopped_scripts
from tests.support.parity import assert_same
from tests.support.workers import ROOT, revive

RESUMED = """
import numpy, signal
model, draws = Net(dropout=0.2), numpy.random.default_rng()
optimizers = torch.optim.AdamW(model.a.parameters(), lr=0.01), torch.optim.SGD(model.b.parameters(), 0.1, momentum=0.9)
scheduler, scaler = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.7), torch.amp.GradScaler("cpu")
loader, calls, seen = torch.utils.data.DataLoader(torch.randn(16, 8), batch_size=4, shuffle=True), 0, []
interrupt = lambda *_: signal.raise_signal(signal.SIGINT) if sys.argv[1] == f"s{calls}" else None
optimizers[0].register_step_post_hook(interrupt)
for epoch in range(3):
    for x in loader:
        calls += 1
        loss = model(x * draws.random()).square().mean()
        loss /= 2
        scaler.scale(loss).backward()
        assert sys.argv[1] != f"e{calls}"
        if calls % 2 == 0:
            [scaler.step(optimizer) for optimizer in optimizers]
            scaler.update()
            scheduler.step()
            seen += [loss.item(), model.a.weight.grad.norm().item()]
            model.zero_grad()
torch.save([model.state_dict(), seen], "result.pt")
"""


@pytest.fixture(autouse=True)
def _ordinary_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_an_unseeded_script_resumes_without_forwards_after_ctrl_c_and_after_an_error(launch):
    with mock.patch("secrets.randbits", return_value=5):
        assert launch(RESUMED, "--checkpoint whole", "-").status == 0
        expected = torch.load("result.pt")
        assert launch(None, "--checkpoint parts", "s2").status == 130
    ran = launch(None, "--checkpoint parts", "e7")
    assert ran.status == 1 and "after step 1" in ran.err and Checkpoint(Path("parts")).facts["step"] == 3
    for _ in ("the rest", "nothing"):
        Path("result.pt").unlink()
        with mock.patch.object(Dispatcher, "forwards", autospec=True, side_effect=Dispatcher.forwards) as forwards:
            ran = launch(None, "--checkpoint parts", "-")
        assert ran.status == 0 and "Warning" not in ran.err, ran.err
        assert_same(torch.load("result.pt"), expected, 1e-6)
    assert not forwards.called and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert not any(path.stat().st_mode & 0o077 for path in Path("parts").iterdir())
    for old, new, cause in [
        ("model, draws", "torch.rand(1); model, draws", "other weights"),
        ("x * draws", "x + draws", "other data"),
        ("0.7", "0.8", "learning rate"),
    ]:
        ran = launch(RESUMED.replace(old, new), "--checkpoint parts", "-")
        assert ran.status == 1 and cause in ran.err and "stays as it was" in ran.err
    assert_same(torch.load("result.pt"), expected, 1e-6)


def test_other_data_is_noticed_though_all_rows_begin_alike(launch):
    body = """
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        x = F.pad(torch.full((32, 7), float(sys.argv[1])), (1, 0))
        train(lambda *_: model(x).square().mean(), optimizer, 2)
    """
    assert launch(body, "--checkpoint kept", "1").status == 0
    ran = launch(None, "--checkpoint kept", "2")
    assert ran.status == 1 and "other data" in ran.err


def test_a_script_that_has_read_its_weights_is_refused_and_can_start_from_them(launch):
    body = """
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        first = torch.no_grad()(model)(torch.ones(8))
        for epoch in range(2):
            train(lambda x, _: model(x).square().mean(), optimizer)
            torch.save(model.state_dict(), f"epoch{epoch}.pt")
        last = torch.no_grad()(model)(torch.ones(1, 8))[0]
    """
    ran = launch(body, "--checkpoint kept")
    assert ran.status == 0 and re.search(r"will not resume .* reads a\.weight at .*train\.py:", ran.err)
    before, last = files(), sys.modules["__main__"].last
    ran = launch(None, "--checkpoint kept")
    assert ran.status == 1 and "It was not started" in ran.err and files() == before
    assert "another folder" in launch(None, "--checkpoint kept --from-weights kept").err
    assert launch(None, "--checkpoint next --from-weights kept").status == 0
    assert_same(sys.modules["__main__"].first, last, 1e-6)


def test_an_output_that_is_too_large_to_record_counts_only_if_it_is_read(launch, monkeypatch):
    monkeypatch.setattr("planner.launch.history._OUTPUT_BYTES", 16)
    monkeypatch.setattr("planner.launch.history._HELD_BYTES", 0)
    body = """
        class Both(Net):
            def forward(self, x):
                return (y := super().forward(x)).square().mean(), y
        model, losses = Both(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(2):
            train(lambda x, _: model(x)[0], optimizer, 1)
            losses.append(torch.no_grad()(model)(torch.ones(4, 8))[int(sys.argv[1])].detach().sum())
    """
    assert "an output of 128 B" in launch(body, "--checkpoint read", "1").err
    assert "Warning" not in launch(None, "--checkpoint unread", "0").err
    losses = sys.modules["__main__"].losses
    assert launch(None, "--checkpoint unread", "0").status == 0
    assert_same(sys.modules["__main__"].losses, losses, 1e-6)


def test_the_folder_that_a_lost_job_names_resumes(launch, workers, monkeypatch):
    body = """
        import builtins
        model = Net()
        optimizer = torch.optim.AdamW(model.parameters())
        train(lambda x, step: builtins.before_step(step) or model(x).square().mean(), optimizer, 4)
    """
    monkeypatch.setattr("planner.driver.journal.Journal.due", lambda *_: True)
    monkeypatch.setattr("planner.driver.reconnecting._RETURN_S", 0.1)
    monkeypatch.setattr("builtins.before_step", lambda _: None, raising=False)
    with mock.patch("secrets.randbits", return_value=5):
        launch(body)
        expected = sys.modules["__main__"].model.state_dict()
        with (
            mock.patch("builtins.before_step", lambda step: workers[0].kill() if step == 3 else None),
            mock.patch("planner.driver.reconnecting.reachable", return_value=set()),
        ):
            folder = re.search(r"Step 2 is saved in (\S+)\. ", launch(None, "--wait-for-devices 0").err)[1]
    revive(workers)
    assert "after step 2" in launch(None, f"--checkpoint {folder}").err
    assert_same(sys.modules["__main__"].model.state_dict(), expected, 1e-6)


@pytest.mark.parametrize(
    ("left", "replaying", "expected"),
    [
        ("1 a\n2 b\n", False, "1 a\n2 b\n3 c\n"),
        ("1 a\n2", False, "1 a\n2 b\n3 c\n"),
        ("1 x\n2 yy\n", True, "1 x\n2 yy\n3 c\n"),
        ("1 a\n2 y\n", False, "1 a\n2 y\n2 b\n3 c\n"),
        ("1 x\n2 y", True, "1 x\n2 y\n2 b\n3 c\n"),
        ("step loss\n1 a\n2 b\n3 c\n", True, "step loss\n1 a\n2 b\n3 c\n"),
        ("# run\nstep loss\n1 a\n2", True, "# run\nstep loss\n1 a\n2 b\n3 c\n"),
    ],
)
def test_a_log_keeps_all_its_lines_and_gets_none_twice(left, replaying, expected, tmp_path):
    (path := tmp_path.resolve() / "log").write_text("old\n" + left)
    with appending_once({str(path): 4}, lambda: None, lambda: replaying):
        for row in ("1a", "2b", "3c"):
            with path.open("a") as file:
                print(*row, file=file)
    assert path.read_text() == "old\n" + expected


def test_a_drawn_script_is_stopped_and_run_again(cluster, tmp_path):
    for seed, features, ending in [(0, stopped_scripts.RESUMABLE, "resumed"), (5, ["log", "saves"], "refused")]:
        assert stopped_scripts.trial(seed, tmp_path / ending, cluster(2), features=features).ending == ending


def test_a_history_of_version_1_resumes(launch):
    shutil.copytree(ROOT / "tests/fixtures/history-v1", ".", dirs_exist_ok=True)
    with mock.patch.object(sys, "argv", ["train.py", "4"]):
        plain = runpy.run_path("train.py")
    assert "after step 2" in launch(None, "--checkpoint checkpoint", "4").err
    resumed = sys.modules["__main__"]
    assert_same((resumed.seen, resumed.model.state_dict()), (plain["seen"], plain["model"].state_dict()))


IN_PIECES = """
import random
class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        block = lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh())
        self.norm, self.blocks = nn.BatchNorm1d(8), nn.ModuleList(block() for _ in range(3))
        self.gain, self.head = nn.Parameter(torch.ones(8)), nn.Linear(8, 2)

    def forward(self, x):
        x = self.norm(x) * self.gain
        for block in self.blocks:
            x = x + block(x) if random.random() < 0.6 else x
        self.features = x.detach()
        return self.head(x).square().mean()

model, seen = Dropping(), []
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(6):
    for _ in range(2):
        (loss := model(torch.randn(4, 8))).backward()
        assert sys.argv[1] != str(step)
    seen += [nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()]
    optimizer.step()
    optimizer.zero_grad()
    seen += [loss.item(), model.features.sum().item()]
    with torch.no_grad():
        seen += [model.eval()(torch.ones(2, 8)).item()] if step == 1 else []
    model.train()
torch.save([model.state_dict(), seen], "result.pt")
"""


def test_a_model_in_pieces_resumes(launch):
    with mock.patch("secrets.randbits", return_value=5):
        ran = launch(IN_PIECES, "--checkpoint whole", "-")
        assert ran.status == 0 and "pieces" in ran.err and "will not resume" not in ran.err, ran.err
        expected = torch.load("result.pt")
        assert launch(None, "--checkpoint parts", "3").status == 1
    for steps in (3, 0):
        Path("result.pt").unlink()
        with mock.patch.object(PieceDispatcher, "finish", autospec=True, side_effect=PieceDispatcher.finish) as finish:
            ran = launch(None, "--checkpoint parts", "-")
        assert ran.status == 0 and f"after step {6 - steps}" in ran.err, ran.err
        assert bool(finish.call_count) == bool(steps)
        assert_same(torch.load("result.pt"), expected, 1e-6)
    ran = launch(IN_PIECES.replace("< 0.6", "< 0.3"), "--checkpoint parts", "-")
    assert ran.status == 1 and "does not repeat" in ran.err and "stays as it was" in ran.err


def test_an_activation_that_is_too_large_to_record_is_not_resumed(launch, monkeypatch):
    monkeypatch.setattr("planner.launch.history._OUTPUT_BYTES", 16)
    ran = launch(IN_PIECES.replace("range(6)", "range(1)"), "--checkpoint kept", "-")
    assert ran.status == 0 and re.search(r"an activation of 128 B at .*train\.py:", ran.err), ran.err
    assert "It was not started" in launch(None, "--checkpoint kept", "-").err
