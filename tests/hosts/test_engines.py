"""`planner launch` under a real torchrun and a real Slurm, as docs/schedulers.md has them."""

import re
import shlex
import subprocess
import sys

import pytest
import torch

from planner.protocol.credentials import Credentials
from tests.support import slurm, testbed, warm
from tests.support.testbed import Host, Testbed
from tests.support.workers import ROOT, is_running, until

pytestmark = [
    pytest.mark.skipif(bool(testbed.unavailable()), reason=testbed.unavailable() or ""),
    pytest.mark.timeout(900),
]

COMMANDS, BATCH_SCRIPT = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/schedulers.md").read_text(), re.DOTALL)
SLOW_S = 300
TRAIN = """
import os, time, torch
from torch import nn

assert not {"RANK", "LOCAL_RANK", "WORLD_SIZE", "SLURM_NTASKS", "SLURM_PROCID"} & set(os.environ)
torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))).double()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(100):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 8, dtype=torch.float64)).square().mean()
    loss.backward()
    optimizer.step()
    print(f"step {step}: {loss.item():.6f}", flush=True)
    if os.path.exists("slow"):
        time.sleep(0.3)
torch.save(model.state_dict(), "trained.pt")
"""


@pytest.fixture
def expected(tmp_path):
    """The weights of the plain run. The script is left in the folder, with a key, and is slow until `slow` goes."""
    (tmp_path / "train.py").write_text(TRAIN)
    warm.run([sys.executable, "train.py"], cwd=tmp_path, check=True, stdout=subprocess.DEVNULL, timeout=SLOW_S)
    Credentials.generate().save(tmp_path / "cluster.key")
    (tmp_path / "slow").touch()
    return torch.load((tmp_path / "trained.pt").rename(tmp_path / "plain.pt"))


def wait_for(pattern, log):
    try:
        return until(lambda: re.search(pattern, log.read_text(), re.DOTALL), SLOW_S, pattern)
    except AssertionError as error:
        raise AssertionError(f"{error} in:\n{log.read_text()}") from None


def pythons(bed, host):
    return [each for each in bed.processes(host) if is_running(each.pid) and re.match("python|planner", each.name())]


def test_torchrun_on_three_hosts_trains_as_plain_pytorch_and_survives_a_killed_worker(tmp_path, expected):
    _, *words = shlex.split(COMMANDS.splitlines()[0].replace("train.py", "--use-all-devices train.py"))
    command, log = [sys.executable, "-m", "torch.distributed.run", *words], tmp_path / "log"
    with Testbed([Host("desk"), Host("tower"), Host("orin")]) as bed, log.open("a") as output:
        agents = [bed.popen(host, command, cwd=tmp_path, stdout=output, stderr=output) for host in bed.hosts]
        names = wait_for(r"The cluster is ([^.]*)\.", log)[1].split(", ")
        assert sorted(names) == sorted(bed.hosts)
        wait_for("step 3:", log)
        [worker] = [each for each in bed.processes(names[1]) if "planner-worker" in each.cmdline()]
        worker.kill()
        wait_for(rf"Warning: [^\n]*{names[1]}.*step \d+:", log)
        (tmp_path / "slow").unlink()
        assert [agent.wait(SLOW_S) for agent in agents] == [0, 0, 0], log.read_text()
        until(lambda: not any(pythons(bed, host) for host in bed.hosts), what="the workers to end")
    assert "The worker was ended by signal 9" in log.read_text() and log.read_text().count("step 99:") == 1
    torch.testing.assert_close(torch.load(tmp_path / "trained.pt"), expected, rtol=0, atol=1e-9)


@pytest.mark.skipif(not slurm.INSTALLED, reason="needs slurmctld, slurmd, slurm-client and munge")
def test_a_slurm_job_saves_at_its_time_limit_and_when_preempted_and_resumes_each_time(tmp_path, expected):
    (tmp_path / "job.sh").write_text(BATCH_SCRIPT.replace("train.py", "--use-all-devices train.py"))
    (log := tmp_path / "log").touch()
    with Testbed([Host("login"), Host("n01", loopback_name=True), Host("n02")]) as bed:
        cluster = slurm.Slurm(bed, "login", ["n01", "n02"])
        with pytest.raises(RuntimeError, match="has 2 nodes, but srun did not start this command"):
            cluster.run("salloc", "--nodes=2", "planner", "launch", "--key", "cluster.key", "train.py", cwd=tmp_path)

        job = cluster.run("sbatch", "--parsable", "--output=log", "job.sh", cwd=tmp_path)
        wait_for(r"The cluster is n01, n02\..*step 3:", log)
        cluster.run("scancel", "--signal=TERM", job)  # As `--signal` does ahead of the limit.
        first = int(wait_for(r"Stopped by SIGTERM\. Step (\d+) is in", log)[1])

        wait_for(rf"Resuming from \S+ after step {first}\..*step {first + 3}:", log)
        cluster.run("scontrol", "requeue", job)  # As a preemption does.
        second = int(wait_for(r"Resuming.*Stopped by SIGTERM\. Step (\d+) is in", log)[1])
        (tmp_path / "slow").unlink()

        wait_for(rf"Resuming from \S+ after step {second}\..*step 99:", log)
        until(lambda: not cluster.run("squeue", "--noheader"), SLOW_S, "the job to end")
        assert re.search(r"JobState=COMPLETED.*Restarts=2", cluster.run("scontrol", "show", "job", job), re.DOTALL)
        assert not any(pythons(bed, host) for host in bed.hosts)
    assert 4 <= first < second < 100 and "Lost the worker" not in log.read_text()
    torch.testing.assert_close(torch.load(tmp_path / "trained.pt"), expected, rtol=0, atol=1e-9)
