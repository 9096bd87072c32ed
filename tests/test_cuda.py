"""Workers and models on GPUs."""

import pytest
import torch
from torch import distributed

import planner
from planner.driver.session import Session
from tests.support import tiny, zoo
from tests.support.device import DEVICE, needs_a_card
from tests.support.parity import adamw, assert_same, compare, sgd

GPU = str(DEVICE)
pytestmark = needs_a_card


@pytest.fixture
def machines(cluster):
    def make(*devices):
        found = cluster(len(devices))
        return found | {"devices": [own | {"device": at} for own, at in zip(found["devices"], devices, strict=True)]}

    return make


@pytest.mark.parametrize(
    "options", [{"stages": 3}, {"stages": 1, "use_all_devices": True}, {"stages": 2, "recompute": True}]
)
def test_cpu_and_gpu_mixed(options, machines):
    def loop(model, optimizer):
        for seed in range(3):
            optimizer.zero_grad()
            (loss := model(**{name: value.cpu() for name, value in tiny.words(seed).items()})["loss"]).backward()
            optimizer.step()
        return loss

    compare(tiny.language().cpu(), loop, machines(GPU, "cpu", GPU), optimizer=adamw, microbatch_size=2, **options)


def test_a_model_that_starts_on_the_gpu(machines):
    def loop(model, optimizer):
        for seed in range(3):
            model(**tiny.words(seed))["loss"].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    compare(tiny.language(), loop, machines(GPU, "cpu"), stages=2, microbatch_size=2)


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "vit", "lstm"])
def test_devices_in_operators_are_rewritten(name, machines):
    case = zoo.CASES[name]

    def loop(model, optimizer):
        case.loss(model, case.batch(4, 6)).backward()
        optimizer.step()

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compare(case.build().train(), loop, machines(GPU, GPU), stages=2, microbatch_size=2, tolerance=1e-4)


def test_dropout_is_the_same_under_recomputation(machines):
    def run(recompute):
        model = tiny.language(dropout=0.5)
        optimizer = sgd(model.parameters())
        with planner.parallelize(model, optimizer, machines(GPU), microbatch_size=2, recompute=recompute):
            torch.manual_seed(0)
            tiny.train(model, optimizer)
        return model.state_dict()

    assert_same(run(True), run(False))


def test_the_profile_has_the_gpus_memory_and_times(machines):
    model = tiny.language()
    profile = planner.profile(model, (), tiny.words(0), machines(GPU), optimizer=adamw(model.parameters()))
    total_bytes = torch.cuda.get_device_properties(GPU).total_memory
    assert 0 < profile.devices[0].free_memory_bytes < total_bytes
    assert all(min(timing.forward_s + timing.backward_s) > 0 for timing in profile.timings)


@pytest.mark.skipif(
    torch.cuda.device_count() < 2 or not distributed.is_nccl_available(), reason="needs NCCL and two GPUs"
)
@pytest.mark.parametrize("options", [{"stages": 2}, {"stages": 1, "use_all_devices": True}])
def test_transfers_and_sums_over_nccl(options, machines):
    cluster = machines("cuda:0", "cuda:1") | {"default_link": {"transport": "torch.distributed"}}
    with Session.open(cluster) as session:
        assert list(session.backends.values()) == ["nccl"]

    def loop(model, optimizer):
        return tiny.train(model, optimizer, length=80)

    _, notes = compare(tiny.language(width=64), loop, cluster, microbatch_size=2, **options)
    assert [note for note in notes if "OR-Tools" not in note] == []
