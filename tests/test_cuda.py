"""Skipped without a GPU."""

import pytest
import torch

import planner
from planner.driver.session import Session
from tests.support import tiny, zoo
from tests.support.parity import adamw, assert_same, compare, sgd

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def machines(*devices):
    return {"devices": [{"name": f"w{index}", "device": device} for index, device in enumerate(devices)]}


@pytest.mark.parametrize(
    "options", [{"stages": 3}, {"stages": 1, "use_all_devices": True}, {"stages": 2, "recompute": True}]
)
def test_cpu_and_gpu_mixed(options):
    compare(
        tiny.language(), tiny.train, machines("cuda:0", "cpu", "cuda:0"), optimizer=adamw, microbatch_size=2, **options
    )


def test_a_model_that_starts_on_the_gpu():
    def loop(model, optimizer):
        for seed in range(3):
            model(**{name: value.cuda() for name, value in tiny.words(seed).items()})["loss"].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    compare(tiny.language().cuda(), loop, machines("cuda:0", "cpu"), stages=2, microbatch_size=2)


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "vit", "lstm"])
def test_devices_in_operators_are_rewritten(name):
    case = zoo.CASES[name]

    def loop(model, optimizer):
        case.loss(model, case.batch(4, 6)).backward()
        optimizer.step()

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compare(case.build().train(), loop, machines("cuda:0", "cuda:0"), stages=2, microbatch_size=2, tolerance=1e-4)


def test_dropout_is_the_same_under_recomputation():
    def run(recompute):
        model = tiny.language(dropout=0.5)
        optimizer = sgd(model.parameters())
        with planner.parallelize(model, optimizer, machines("cuda:0"), microbatch_size=2, recompute=recompute):
            torch.manual_seed(0)
            tiny.train(model, optimizer)
        return model.state_dict()

    assert_same(run(True), run(False))


def test_the_profile_has_the_gpus_memory_and_times():
    model = tiny.language()
    profile = planner.profile(model, (), tiny.words(0), machines("cuda:0"), optimizer=adamw(model.parameters()))
    assert 0 < profile.devices[0].free_memory_bytes <= torch.cuda.get_device_properties(0).total_memory
    assert all(min(timing.forward_s + timing.backward_s) > 0 for timing in profile.timings)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
@pytest.mark.parametrize("options", [{"stages": 2}, {"stages": 1, "use_all_devices": True}])
def test_transfers_and_sums_over_nccl(options):
    cluster = machines("cuda:0", "cuda:1") | {"default_link": {"transport": "torch.distributed"}}
    with Session.open(cluster) as session:
        assert list(session.backends.values()) == ["nccl"]

    def loop(model, optimizer):
        return tiny.train(model, optimizer, length=80)

    assert compare(tiny.language(width=64), loop, cluster, microbatch_size=2, **options)[1] == []
