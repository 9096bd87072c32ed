"""Scripts whose libraries change the model in mid-run. Each kind of call is captured whole, once, in micro-batches."""

from pathlib import Path
from unittest import mock

import pytest
import torch

from planner.frontend.capturing import Capturer
from tests.libraries import runs


@pytest.mark.parametrize(("name", "captures"), [("neftune", 1), ("lit_swa", 2), ("distil", 4)])
def test_launched_script(name, captures, machines, tmp_path):
    script = Path(__file__).parent / "jobs" / f"{name}.py"
    with mock.patch.object(runs.Run, "after_step"):
        plain = runs.plainly(script, [], tmp_path / "plain")
        with mock.patch.object(Capturer, "send", autospec=True, side_effect=Capturer.send) as send:
            run = runs.launched(script, [], tmp_path / "launched", machines)
    torch.testing.assert_close(run.variables["result"], plain.variables["result"], rtol=1e-4, atol=1e-5)
    assert (run.told, run.captures, [len(pipe.plan.stages) for pipe in run.pipes]) == ([], captures, [2])
    assert all(call.args[1].whole.interface.batch_symbols for call in send.call_args_list)
