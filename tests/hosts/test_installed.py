"""The package as users get it: built, installed outside the checkout, and driven by the manual's own commands."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import sysconfig

import pytest

from tests.support.workers import ROOT


def install(folder, requirement):
    """A new environment that sees this one's dependencies, but not the checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True, timeout=60)
    [packages] = (folder / "env").glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", folder / "env/bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", requirement], check=True, timeout=200)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return environment | {"PATH": f"{folder / 'env/bin'}{os.pathsep}{os.environ['PATH']}"}


def shell(line, folder, environment):
    done = subprocess.run(
        shlex.split(line, comments=True), cwd=folder, env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.mark.timeout(600)
def test_the_steps_run_from_a_wheel(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT], check=True, capture_output=True, timeout=200
    )
    environment = install(tmp_path, next(tmp_path.glob("*.whl")))
    assert str(tmp_path) in shell("python -c 'import planner; print(planner.__file__)'", tmp_path, environment)
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/step-by-step.md").read_text(), re.DOTALL)
    worker, address, ran = None, None, set()
    try:
        for language, text in blocks:
            if language == "json":
                (tmp_path / "cluster.json").write_text(text.replace("desk.lan:7070", address))
            elif language == "python":
                (tmp_path / "own_loop.py").write_text(text)
            for line in text.splitlines() if language == "sh" else ():
                ran.add(line.split()[1])
                if line.startswith("planner worker"):  # The second machine is a second process.
                    command = shlex.split(line.replace("0.0.0.0:7070", "127.0.0.1:0"), comments=True)
                    worker = subprocess.Popen(
                        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, start_new_session=True
                    )
                    address = json.loads(worker.stdout.readline())["address"]
                elif not line.startswith("scp"):
                    shell(line, tmp_path, environment)
    finally:
        if worker:
            os.killpg(worker.pid, signal.SIGKILL)
            worker.communicate(timeout=30)
    assert {"profile", "solve", "emit", "run", "report", "own_loop.py"} <= ran
    assert all((tmp_path / name).exists() for name in ("report.html", "trained.pt", "checkpoint/model.safetensors"))


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_four_commands_run_from_a_git_url(tmp_path):
    environment = install(tmp_path, f"git+{ROOT.as_uri()}")
    shell("planner init", tmp_path, environment)
    (tmp_path / "cluster.json").write_text('{"devices": [{"name": "here"}]}')
    for line in ("profile --microbatch-size 4", "solve profile.json -o plan.json", "emit"):
        shell(f"planner {line}", tmp_path, environment)
    assert len(json.loads(shell("planner run --plan plan.json --steps 2 --json", tmp_path, environment))["losses"]) == 2
