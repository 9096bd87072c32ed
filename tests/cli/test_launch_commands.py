"""`planner launch` on modules, on commands, and on the processes that they start."""

import json
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

from planner.driver.checkpoint import Checkpoint
from tests.support.launched import FLAGS, write
from tests.support.parity import assert_same

TRAINING = """
torch.manual_seed(0)
model = Net()
train(lambda x, _: model(x).square().mean(), torch.optim.AdamW(model.parameters()))
"""


def command(name, text):
    (path := Path("bin", name)).parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def test_a_module_is_run_as_python_would(launch, planner, tmp_path, monkeypatch):
    Path("launched_package").mkdir()
    Path("launched_package/__init__.py").write_text("RATE = 7")
    write(TRAINING + "from . import RATE\nprint(__name__, __package__, RATE, sys.argv, sys.path[0])")
    file = Path("train.py").rename(tmp_path / "launched_package/__main__.py")
    ran = planner(f"launch {FLAGS} -m launched_package --stages -m")
    del sys.modules["launched_package"]
    assert ran == (
        0,
        f"__main__ launched_package 7 {[str(file), '--stages', '-m']} {tmp_path}\n",
        "Parallelizing Net.\n",
    )
    for name in ("no_such.module", "json.no_such", ".relative"):
        ran = planner(f"launch -m {name}")
        assert ran.status == 1 and f"There is no module {name}." in ran.err


def test_a_command_is_found_on_the_path_and_its_helpers_import_no_torch(launch, planner, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import builtins; builtins.own = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    before = dict(os.environ)
    command("console", f"#!{sys.executable}\nimport os, sys; print(os.getpid(), sys.argv[1:]); sys.exit(3)")
    assert planner("launch console -x")[:2] == (3, f"{os.getpid()} ['-x']\n")
    helper = "import sys; sys.exit(5 if own and not {'torch', 'numpy', 'psutil'} & set(sys.modules) else 1)"
    command("shell", f'#!/bin/sh\n{sys.executable} -c "{helper}"')
    assert planner("launch shell").status == 5
    assert "There is no file or command nothing" in planner("launch nothing").err
    assert {**os.environ, "PYTEST_CURRENT_TEST": ""} == before | {"PYTEST_CURRENT_TEST": ""}


def test_a_child_with_its_own_environment_trains_saves_and_is_recorded(launch, planner):
    write(TRAINING + "torch.save([model.state_dict(), random.random()], 'result.pt')\nsys.exit(4)")
    Path("train.py").write_text("import random; random.seed(3)\n" + Path("train.py").read_text())
    Path("tool.py").write_text(
        "import os, subprocess, sys\n"
        "sys.exit(subprocess.run([sys.executable, 'train.py'], env=os.environ | {'PYTHONPATH': '.'}).returncode)"
    )
    with pytest.raises(SystemExit):
        runpy.run_path("train.py")
    expected = torch.load("result.pt")
    Path("result.pt").unlink()
    ran = planner(f"launch {FLAGS} --checkpoint kept --record run --model model tool.py")
    assert ran == (4, "", ""), "the child has said all"
    assert_same(torch.load("result.pt"), expected, 1e-5)
    assert Checkpoint(Path("kept")).facts["step"] == 3
    assert len(json.loads(Path("run/plan.json").read_text())["stages"]) == 2


def test_a_child_that_ignores_pythons_variables_is_named(launch, planner):
    Path("parent.py").write_text(
        "import subprocess, sys\n"
        "subprocess.run([sys.executable, '-I', '-c', 'import time, torch; time.sleep(1)'], check=True, timeout=100)"
    )
    assert "time.sleep(1)'` uses torch without the cluster" in planner("launch parent.py").err


def test_a_shells_child_without_planners_variables_is_named_once(launch, planner):
    child = f"PYTHONPATH=. {sys.executable} -c 'import time, torch; time.sleep(2)'"
    Path("run.sh").write_text(f"#!/bin/sh\n{child}\nexit 3")
    Path("run.sh").chmod(0o700)
    status, _, err = planner("launch ./run.sh")
    assert (status, err.count("time.sleep(2)'` uses torch without the cluster")) == (3, 1)
