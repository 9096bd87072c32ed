"""AMD's, Intel's and Apple's devices, over stand-ins that answer only what the installed torch's modules would."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import planner
from planner.driver.direct_links import backend_for
from planner.errors import ConfigError
from planner.profiling.proof import is_foreign
from planner.program.accelerators import kind_of, local_gpus
from planner.program.graph import Graph, Node, ref
from planner.program.interpret import Draws, Interpreter
from planner.protocol import machine
from planner.worker.devices import open_device
from planner.worker.devices.accelerator import AsAccelerator
from planner.worker.devices.vendors import MpsDevice, RocmDevice, XpuDevice

GIB, HERE = 2**30, torch.device("cpu")


def answering(module, **answers):
    """A module with these functions alone, each with the signature of the real one."""
    own = {name: mock.create_autospec(getattr(module, name), return_value=value) for name, value in answers.items()}
    return SimpleNamespace(**own)


def test_an_intel_card_is_reached_through_torch_accelerator(monkeypatch):
    card = SimpleNamespace(name="Arc", total_memory=8 * GIB, uuid="a", is_integrated_gpu=False)
    stream = mock.create_autospec(torch.xpu.Stream, instance=True)
    own = answering(
        torch.xpu,
        get_device_properties=card,
        current_stream=stream,
        is_bf16_supported=True,
        set_per_process_memory_fraction=None,
    )
    own.Stream, own.Event = mock.Mock(), mock.create_autospec(torch.xpu.Event.__new__)
    common = answering(
        torch.accelerator,
        get_memory_info=(4 * GIB, 8 * GIB),
        memory_reserved=GIB,
        memory_allocated=GIB // 2,
        max_memory_allocated=7,
        **dict.fromkeys(("set_device_index", "reset_peak_memory_stats", "empty_cache")),
    )
    monkeypatch.setattr(torch, "accelerator", common)
    device = XpuDevice(HERE, own)
    device.limit.declared["job"] = GIB
    device.activate()
    own.set_per_process_memory_fraction.assert_called_once_with(pytest.approx(2.05 / 8), HERE)
    assert device.free_bytes() == int(4.25 * GIB * 0.95) and device.room_bytes() == GIB
    assert (device.description(), device.take_peak_bytes(), device.lacks_bf16()) == ("Arc", 7, False)
    assert device.memory_pool() != machine.memory_pool()
    device.release_memory()
    assert common.empty_cache.called and stream.synchronize.called


@pytest.mark.parametrize("module", [torch.cuda, torch.xpu])
def test_a_types_own_module_has_all_that_is_asked_of_torch_accelerator(module):
    names = ("set_device_index", "get_memory_info", "memory_reserved", "memory_allocated", "max_memory_allocated")
    for name in (*names, "reset_peak_memory_stats", "empty_cache", "synchronize"):
        assert callable(getattr(torch.accelerator, name)) and callable(getattr(AsAccelerator(module), name))


def test_an_apple_gpu_shares_the_hosts_memory_and_waits_for_its_marks(monkeypatch):
    own = answering(
        torch.mps,
        recommended_max_memory=4 * GIB,
        driver_allocated_memory=GIB,
        current_allocated_memory=GIB,
        **dict.fromkeys(("set_per_process_memory_fraction", "synchronize", "empty_cache")),
    )
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 16 * GIB)
    device = MpsDevice(HERE, own)
    device.limit.declared["job"] = GIB
    device.activate()
    own.set_per_process_memory_fraction.assert_called_once_with(pytest.approx(2.05 / 4))
    assert (device.free_bytes(), device.memory_pool()) == (int(2.75 * GIB * 0.95), machine.memory_pool())
    assert device.download(device.upload({"x": torch.ones(2)}))()["x"].tolist() == [1, 1]
    own.synchronize.reset_mock()
    first, second = device.seconds([device.working_mark(), device.mark()])
    assert first <= second and own.synchronize.call_count == 2


def test_an_apple_gpus_draws_are_seeded(monkeypatch):
    monkeypatch.setattr(torch.mps, "manual_seed", seeded := mock.create_autospec(torch.mps.manual_seed))
    graph = Graph(nodes=(Node(name="y", op="aten.rand_like.default", args=(ref("x"),), draw=0),), outputs=("y",))
    for microbatch in (0, 1, 0):
        Interpreter(graph, torch.device("mps:0")).run({"x": torch.ones(1)}, Draws(5, microbatch))
    first, second, again = seeded.call_args_list
    assert first == again != second


def test_an_amd_card_is_told_from_nvidias_and_refused_without_kernels(monkeypatch):
    card = SimpleNamespace(name="Radeon", gcnArchName="gfx1031:xnack-")
    answers = {"is_available": True, "device_count": 1, "get_device_properties": card, "get_arch_list": ["gfx1030"]}
    for name, function in vars(answering(torch.cuda, **answers)).items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    device = open_device(None)
    assert (type(device), kind_of(device.torch), local_gpus()) == (RocmDevice, "rocm", ["cuda:0"])
    assert device.lacks_bf16()
    with pytest.raises(ConfigError, match=r"no kernels for Radeon \(gfx1031\)"):
        device.activate()


def worker(kind):
    same = {"torch_version": torch.__version__, "libraries": {}, "backends": ("gloo", "nccl")}
    return SimpleNamespace(device_type=kind, memory_pool=object(), **same)


@pytest.mark.parametrize(("hip", "trusted"), [(None, ["cuda"]), ("7.2", [])])
def test_only_an_nvidia_card_beside_another_goes_without_proof(hip, trusted, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    kinds = ("cpu", "cuda", "rocm", "xpu", "mps")
    assert [kind for kind in kinds if not is_foreign(worker(kind), torch.device("cuda:0"))] == trusted
    assert [backend_for(worker("cuda"), worker(kind)) for kind in ("cuda", "rocm")] == ["nccl", "gloo"]


def test_each_kind_can_be_named_and_a_missing_one_says_what_to_install():
    devices = [{"name": name, "device": name} for name in ("xpu", "MPS")]
    assert [each.device for each in planner.Cluster.load({"devices": devices}).devices] == ["xpu:0", "mps:0"]
    for name, words in (("xpu:99", "There is no xpu:99"), ("mps:1", "There is no mps:1"), ("rocm", "AMD card")):
        with pytest.raises(ConfigError, match=words):
            open_device(name)
