"""`planner launch --checkpoint`."""

import signal
from unittest import mock

import torch

from tests.support.parity import assert_same

RESUMED = """
import signal
model = Net(dropout=0.2)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler, scaler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7), torch.amp.GradScaler("cpu")
loader, calls = torch.utils.data.DataLoader(torch.randn(16, 8), batch_size=4, shuffle=True), 0
optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGTERM) if sys.argv[1] == f"s{calls}" else None)
for epoch in range(3):
    for x in loader:
        calls += 1
        loss = model(x).square().mean()
        loss /= 2
        scaler.scale(loss).backward()
        assert sys.argv[1] != f"e{calls}"
        if calls % 2 == 0:
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
torch.save(model.state_dict(), "result.pt")
"""


def test_a_checkpoint_resumes_an_unseeded_script_after_a_signal_and_after_an_error(launch):
    handler = signal.getsignal(signal.SIGINT)
    with mock.patch("secrets.randbits", side_effect=[5, 5]):
        assert launch(RESUMED, "--checkpoint whole", "-").status == 0
        expected = torch.load("result.pt")
        ran = launch(None, "--checkpoint parts", "s2")
    assert ran.status == 130 and "Writing step 1" in ran.err
    ran = launch(None, "--checkpoint parts", "e7")
    assert ran.status == 1 and "after step 1" in ran.err and "Writing step 3" in ran.err
    ran = launch(None, "--checkpoint parts", "-")
    assert ran.status == 0 and "Writing step 6" in ran.err and signal.getsignal(signal.SIGINT) is handler
    assert_same(torch.load("result.pt"), expected, 1e-6)
    assert "starts from other weights" in launch("torch.manual_seed(1)" + RESUMED, "--checkpoint parts", "-").err


def test_a_change_after_the_last_step_is_not_resumed_twice(launch, monkeypatch):
    body = RESUMED.replace("optimizer.zero_grad()", "optimizer.zero_grad(); model.a.weight.data.mul_(0.9)")
    with mock.patch("secrets.randbits", return_value=5):
        ran = launch(body, "--checkpoint edited", "-")
        assert "changed the model after its last step" in ran.err and "Writing" not in ran.err
        expected = torch.load("result.pt")
        monkeypatch.setattr("planner.driver.journal.Journal.due", lambda *_: True)
        launch(None, "--checkpoint edited", "e7")
    assert "after step 3" in launch(None, "--checkpoint edited", "-").err
    assert_same(torch.load("result.pt"), expected, 1e-6)
