from types import SimpleNamespace

import pytest
import torch

from planner.protocol import machine
from planner.worker.devices import CudaDevice, open_device

CPU, GPU = open_device("cpu"), CudaDevice(torch.device("cuda:0"))
V1 = {
    "own": "4:memory:/job/step\n1:cpu,cpuacct:/job",
    "memory/job/memory.limit_in_bytes": "1000",
    "memory/job/memory.usage_in_bytes": "700",
    "memory/job/memory.stat": "inactive_file 5\ntotal_inactive_file 150\ntotal_active_file 50",
    "memory/job/step/memory.limit_in_bytes": "9223372036854771712",
    "memory/job/step/memory.usage_in_bytes": "700",
    "cpu,cpuacct/job/cpu.cfs_quota_us": "1000",
    "cpu,cpuacct/job/cpu.cfs_period_us": "2000",
}
V2 = {
    "own": "0::/job/step",
    "job/memory.max": "1000",
    "job/memory.current": "700",
    "job/memory.stat": "anon 500\ninactive_file 200",
    "job/step/memory.max": "max",
    "job/cpu.max": "1000 2000",
    "job/step/cpu.max": "max 100000",
}


@pytest.fixture(params=[V1, V2], ids=["v1", "v2"])
def limited(request, tmp_path, monkeypatch):
    for name, text in request.param.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")


def test_the_limits_of_an_enclosing_cgroup_hold(limited):
    assert machine.cpu_share() == 0.5
    assert (CPU.free_bytes(), machine.usable_cores()) == (500, 1)


@pytest.mark.parametrize(("integrated", "free_bytes"), [(1, 520), (0, 9020)])
def test_a_gpu_that_shares_the_hosts_memory_is_in_its_pool(limited, monkeypatch, integrated, free_bytes):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=integrated))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (9000, 10_000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 30)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 10)
    assert GPU.free_bytes() == free_bytes
    assert (GPU.memory_pool() == CPU.memory_pool()) == bool(integrated)


def test_a_wrapped_lack_of_memory_is_recognised():
    wrapped = ValueError("stage 2 failed")
    assert not CPU.is_out_of_memory(wrapped)
    wrapped.__cause__ = torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
    assert CPU.is_out_of_memory(wrapped)
