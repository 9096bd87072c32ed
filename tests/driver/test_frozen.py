"""Snapshots name frozen weights, the journal writes no large gradients, and a short driver keeps tensors in files."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

import planner
from planner.capture import check, sample
from planner.capture.handovers import Handovers
from planner.driver.checkpoint import Checkpoint
from planner.program.mapped import MappedMemory, borrowed
from tests.support import tiny
from tests.support.parity import adamw, assert_same, compare, hand_plan

WIDTH = 192
MATRIX_BYTES = 8 * WIDTH**2


def adapted(file=None):
    """Only the biases train. With a `file`, the weights are mapped from it."""
    model = tiny.language(width=WIDTH)
    if file:
        save_file(model.blocks.state_dict(), file)
        model.blocks.load_state_dict(load_file(file), assign=True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith("bias"))
    return model


@pytest.fixture(scope="module")
def plan(cluster):
    return hand_plan(adapted(), tiny.words(0), cluster(), tiny.CHAIN)


def snapshot_bytes(pipe):
    pipe._job.checkpointer.snapshot()
    return sum(path.stat().st_size for path in pipe._job.driver.journal.snapshot.folder.iterdir())


def test_a_frozen_weight_is_written_only_when_its_source_no_longer_has_it(cluster, plan, tmp_path):
    model, plain = adapted(tmp_path / "weights"), adapted()
    pairs = [(each, adamw(each.parameters())) for each in (model, plain)]
    with planner.parallelize(*pairs[0], cluster(), plan=plan) as pipe:

        def go_on_from_a_snapshot(seed):
            assert_same(*(tiny.train(*pair, seeds=[seed]) for pair in pairs))
            matrices = snapshot_bytes(pipe) // MATRIX_BYTES
            pipe._job.driver.disconnect()
            return matrices

        assert go_on_from_a_snapshot(0) == 0
        for each in (model, plain):
            each.blocks[0].weight.data.mul_(0.5)
        assert (go_on_from_a_snapshot(1), go_on_from_a_snapshot(2)) == (1, 1)
        assert_same(model.blocks[1].weight.sum(), plain.blocks[1].weight.sum())
        (tmp_path / "weights").unlink()
        assert go_on_from_a_snapshot(3) == 3
        pipe.save(tmp_path / "saved")
    assert_same(model.state_dict(), plain.state_dict())
    assert_same(load_file(tmp_path / "saved/model.safetensors"), dict(plain.state_dict()))


def test_a_source_that_has_changed_is_refused(cluster, plan, tmp_path):
    model = adapted(path := tmp_path / "weights")
    with planner.parallelize(model, optimizer := adamw(model.parameters()), cluster(), plan=plan) as pipe:
        tiny.train(model, optimizer, seeds=[0])
        snapshot = pipe._job.driver.journal.snapshot
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
        with pytest.raises(planner.ConfigError, match=r"blocks\.2\.weight came from .*weights, which has changed"):
            snapshot.entry("blocks.2.weight")


def test_a_job_that_ends_in_a_fault_leaves_a_whole_checkpoint(cluster, plan, workers, tmp_path):
    model = adapted(tmp_path / "weights")
    with planner.parallelize(model, optimizer := adamw(model.parameters()), cluster(), plan=plan, recover=False):
        tiny.train(model, optimizer, seeds=[0])
        workers[0].child.kill()
        with pytest.raises(planner.WorkerError) as caught:
            tiny.train(model, optimizer)
    assert Checkpoint(caught.value.checkpoint).version == 2
    assert_same(load_file(caught.value.checkpoint / "model.safetensors"), dict(adapted().state_dict()))


def test_large_output_gradients_are_replayed_and_never_written(cluster):
    model, x = tiny.Custom(tiny.Custom.chain), tiny.numbers(4, 10_000, 4)
    plain, plan = copy.deepcopy(model), hand_plan(model, (x,), cluster(), tiny.CHAIN)
    with planner.parallelize(model, adamw(model.parameters()), cluster(), plan=plan) as pipe:
        for each in (model, plain):
            each(x).backward(gradient := x.clone())
            gradient.zero_()
        assert_same(model.a.weight.grad, plain.a.weight.grad)
        assert pipe._job.driver.journal._log_path.stat().st_size < x.nbytes / 10
        pipe._job.driver.disconnect()
        assert_same(model.b.weight.grad, plain.b.weight.grad)


@pytest.fixture
def _short_of_memory(monkeypatch):
    monkeypatch.setattr("planner.driver.interface.free_memory_bytes", lambda: 0)
    monkeypatch.setattr(sample, "free_bytes", lambda _: 0)
    monkeypatch.setattr(sample, "_WORTH_A_FILE_BYTES", 1)
    monkeypatch.setattr(check, "_WHOLE_GRADIENTS_BYTES", 0)


@pytest.mark.usefixtures("_short_of_memory")
def test_a_driver_without_memory_compares_trains_evaluates_and_closes(cluster, plan):
    def loop(model, optimizer):
        model.blocks[1].requires_grad_()
        losses = tiny.train(model, optimizer, length=20)
        with torch.no_grad():
            return losses, model.eval()(**tiny.words(5))

    _, notes = compare(adapted(), loop, cluster(), plan=plan, optimizer=adamw)
    assert not notes


@pytest.fixture
def _by_values_alone(monkeypatch):
    monkeypatch.setattr(Handovers, "first_difference", lambda *_: None)


def with_another_gradient_when_traced(x):
    return ((x + x.detach()) / 2, x)[type(x) is not torch.Tensor]


@pytest.mark.usefixtures("_short_of_memory", "_by_values_alone")
def test_a_wrong_gradient_is_found_without_memory_too(cluster):
    def forward(self, x):
        hidden = self.a(x)
        return self.b(with_another_gradient_when_traced(hidden)).sum()

    with (
        pytest.warns(planner.PlannerWarning, match=r"in 2 pieces.*gradient of a\.weight"),
        planner.parallelize(model := tiny.Custom(forward), cluster=cluster()),
    ):
        model(tiny.numbers(4, 20, 4))


@pytest.mark.usefixtures("_short_of_memory", "_by_values_alone")
def test_a_shortened_comparison_is_not_made_on_padding(cluster):
    def forward(self, x, labels):
        hidden = self.a(x)
        logits = self.b(with_another_gradient_when_traced(hidden))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

    labels = torch.full([5, 30], -100)
    labels[:, 12:18] = labels[4, 18:] = 1
    with (
        pytest.warns(planner.PlannerWarning, match=r"in 2 pieces.*gradient of a\.weight"),
        planner.parallelize(model := tiny.Custom(forward), cluster=cluster()),
    ):
        model(tiny.numbers(5, 30, 4), labels)


def test_a_mapped_tensor_keeps_its_layout_and_what_is_written_to_it(tmp_path):
    tensor = tiny.numbers(3, 4, 5).bfloat16().permute(2, 0, 1)
    stored = MappedMemory(tmp_path).store(tensor)
    borrowed(stored).mul_(2)
    assert stored.stride() == tensor.stride()
    assert torch.equal(stored, 2 * tensor)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_that_names_a_lost_file_loads_into_a_model_that_has_those_weights(cluster, plan, tmp_path):
    model = adapted(tmp_path / "weights")
    with planner.parallelize(model, optimizer := adamw(model.parameters()), cluster(), plan=plan, checkpoint=tmp_path):
        tiny.train(model, optimizer, seeds=[0])
    (tmp_path / "weights").unlink()
    again, other = adapted(), adapted()
    other.blocks[2].weight.data.zero_()
    with planner.parallelize(again, adamw(again.parameters()), cluster()) as pipe:
        pipe.load(tmp_path)
    with (
        planner.parallelize(other, adamw(other.parameters()), cluster()) as pipe,
        pytest.raises(planner.ConfigError, match=r"blocks\.2\.weight came from"),
    ):
        pipe.load(tmp_path)
    assert_same(again.state_dict(), model.state_dict())
    assert_same(other.blocks[0].bias, adapted().blocks[0].bias)
