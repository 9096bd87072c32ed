from types import SimpleNamespace

import pytest
import torch

from planner.errors import ConfigError
from planner.protocol import machine
from planner.worker.devices import open_device
from planner.worker.devices.vendors import CudaDevice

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
    assert (machine.free_memory_bytes(), machine.usable_cores()) == (500, 1)


@pytest.mark.parametrize(("integrated", "free_bytes"), [(1, 0), (0, 950)])
def test_a_gpu_that_shares_the_hosts_memory_is_in_its_pool(limited, monkeypatch, integrated, free_bytes):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=integrated))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**28 + 980, 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 30)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 10)
    assert GPU.free_bytes() == free_bytes
    assert (GPU.memory_pool() == CPU.memory_pool()) == bool(integrated)


def test_a_card_that_torch_has_no_kernels_for_refuses_the_job(monkeypatch):
    card = SimpleNamespace(name="NVIDIA GeForce GTX 1070", major=6, minor=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_120", "compute_120"])
    with pytest.raises(ConfigError, match=r"(?s)GTX 1070.*12\.6"):
        GPU.activate()


@pytest.mark.parametrize(
    ("words", "lacking"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830, please', True),
        ('!handles_.at(i) INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":393, please', True),
        ('false INTERNAL ASSERT FAILED at "../aten/src/ATen/native/Convolution.cpp":393, please', False),
        ("CUDA error: device-side assert triggered", False),
    ],
)
def test_a_lack_of_memory_is_recognised_in_its_own_words(words, lacking):
    assert GPU.is_out_of_memory(RuntimeError(words)) == lacking


def test_a_wrapped_lack_of_memory_is_recognised():
    wrapped = ValueError("stage 2 failed")
    assert not CPU.is_out_of_memory(wrapped)
    wrapped.__cause__ = torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
    assert CPU.is_out_of_memory(wrapped)
