"""A short run of generated loops from a fixed seed. `python -m benchmarks.loops` is the long one, and shrinks."""

from unittest import mock

import pytest
import torch

from planner.frontend.planning import Planner
from tests.support.loops import state
from tests.support.loops.machine import Failure, Tally, Twins, replay, search
from tests.support.loops.registry import OPERATIONS

LOOPS = 50


def test_generated_loops_train_as_plain_pytorch_does(cluster, tmp_path):
    tally = Tally()
    search(state.Arena(cluster(), tmp_path), 0, LOOPS, tally, shrink=False)
    assert len(tally.loops) == LOOPS
    assert tally.fresh_loops > 1
    assert tally.operations["train"] > LOOPS / 2


def test_custom_functions_in_one_loop(cluster, tmp_path):
    actions = [[("start", 0, "adamw", "all", "sgd"), ("parallelize", "2x2,1", "1f1b", "first", None)]]
    for name in OPERATIONS["use_function"].choices[0]:
        backwards = [("backward", which, 0.25) for which in ("last", "sum", "twice")]
        actions += [[("use_function", name), *backwards], [("train", "inside", 6)]]
    replay(state.Arena(cluster(), tmp_path), actions)


def test_an_optimizers_state_is_in_the_order_of_its_parameters_wherever_they_step(cluster, tmp_path):
    begin = [("start", 52, "adamw", "with_outside", "sgd"), ("parallelize", "2", "1f1b", "first", None)]
    replay(
        state.Arena(cluster(), tmp_path), [begin, [("train", "module_before", 2), ("hold_optimizer_state", 0, "rows")]]
    )


def test_like_blocks_in_one_loop(cluster, tmp_path):
    begin = [("start", 0, "adamw", "all", "sgd"), ("parallelize", "2x2,1", "1f1b", "first", None)]
    differences = OPERATIONS["train_through_like_blocks"].choices[0]
    replay(state.Arena(cluster(), tmp_path), [begin, *([("train_through_like_blocks", each)] for each in differences)])


def test_stored_numbers_in_one_loop(cluster, tmp_path):
    begin = [("start", 0, "adamw", "all", "sgd"), ("parallelize", "2x2,1", "1f1b", "first", None), ("toggle_log",)]
    calls = [("backward", "sum", 0.25), ("accumulate", 3, "before"), ("evaluate", "no_grad", 5), ("train", "inside", 6)]
    replay(state.Arena(cluster(), tmp_path), [begin, calls, [("reset_log", "replace"), *calls]])


@pytest.mark.parametrize("layout", ["summing", "2x2,1"])
def test_batch_norm_and_a_router_loss_in_one_loop(cluster, tmp_path, layout):
    begin = [("start", 0, "adamw", "all", "sgd"), ("parallelize", layout, "1f1b", "first", None)]
    begin += [("toggle_router_loss",), *[("toggle_batch_norm",)] * (layout != "summing")]
    calls = [("backward", "sum", 0.25), ("accumulate", 3, "before"), ("evaluate", "no_grad", 5), ("train", "inside", 6)]
    replay(state.Arena(cluster(), tmp_path), [begin, calls, [("toggle_batch_norm",), *calls]])


def test_a_second_derivative_of_pieces_whose_model_writes_to_other_buffers(cluster, tmp_path):
    begin = [("start", 0, "sgd", "all", "sgd"), ("toggle_pieces", "touches"), ("toggle_batch_norm",)]
    begin += [("parallelize", "2", "1f1b", "first", None), ("train", "inside", 6)]
    replay(state.Arena(cluster(), tmp_path), [begin, [("gradient_penalty", "parameters", 4)]])


def test_what_needs_no_graph_break_in_one_loop(cluster, tmp_path):
    begin = [("start", 0, "adamw", "all", "sgd"), ("parallelize", "split and chunked", "1f1b", "first", None)]
    hooks = [("backward_with_hook", name, 5) for name in OPERATIONS["backward_with_hook"].choices[0]]
    others = [("read_after_step", True), ("sum_into_buffer", 6), ("distil_feature", 5), ("resize_and_back", 4)]
    replay(state.Arena(cluster(), tmp_path), [begin, *([each, ("step", "all")] for each in (*hooks, *others))])


@pytest.mark.parametrize("use", ["train", "evaluate"])
def test_a_batch_outgrows_the_plan_within_a_step(cluster, tmp_path, use):
    begin = [
        ("start", 0, "adamw", "all", "sgd"),
        ("parallelize", "tight", "1f1b", "first", None),
        ("train", "inside", 4),
    ]
    burst = [("call", "outside", 4), ("accumulate_past_a_large_batch", 4, "one_behind", use), ("backward", "last", 1.0)]
    with mock.patch.object(Planner, "_grow", autospec=True, side_effect=Planner._grow) as grow:
        replay(state.Arena(cluster(), tmp_path), [begin, burst, [("step", "all")]])
    assert grow.call_count == 1


def test_a_backward_on_a_full_disk_counts_once_in_a_held_gradient(cluster, tmp_path):
    begin = [("start", 0, "sgd", "all", "sgd"), ("parallelize", "v", "1f1b", "first", None), ("train", "inside", 4)]
    burst = [("assign", "grad", "all", "held"), ("edit", "foreach", "grad", "all"), ("full_disk", "backward")]
    replay(state.Arena(cluster(), tmp_path), [begin, burst])


def test_rounding_alone_raises_no_alarm(monkeypatch):
    """Both sides are plain, and each gets its own noise on the inputs."""
    exact, generator = state.batch, torch.Generator().manual_seed(0)

    def noisy(seed, rows):
        x, labels = exact(seed, rows)
        return x + 1e-14 * torch.randn(x.shape, dtype=x.dtype, generator=generator).to(x), labels

    monkeypatch.setattr(state, "batch", noisy)
    tally = Tally()
    search(None, 0, 100, tally, shrink=False)
    assert len(+tally.operations) > 0.8 * len(OPERATIONS)


@pytest.mark.parametrize(
    ("kind", "pick"),
    [
        ("wrong weight", lambda side: side.model.b.bias.data),
        ("wrong gradient", lambda side: side.model.b.bias.grad),
        ("wrong buffer", lambda side: side.model.scale),
        ("wrong state of AdamW", lambda side: side.optimizers[0].state[side.model.b.bias]["exp_avg"]),
        ("wrong reference", lambda side: side.references[0][2][0]),
    ],
)
def test_a_small_difference_is_found(kind, pick):
    twins = Twins(None)
    twins.act([("start", 0, "adamw", "all", "sgd"), ("train", "inside", 4), ("hold", "data", "grad", "a.weight")])
    pick(twins.twin)[0] += 1e-6
    with pytest.raises(Failure, match=kind) as caught:
        twins.act([("edit", "scale", "weight", "b.weight")])
    assert caught.value.silent


@pytest.mark.parametrize("layout", ["1x2", "2x2,1", "1,2x2"])
def test_a_bad_label_on_one_replica_leaves_the_buffers_of_plain_pytorch(layout, cluster, tmp_path):
    start = [("start", 0, "adamw", "all", "sgd"), ("parallelize", layout, "gpipe", "first", None)]
    replay(state.Arena(cluster(), tmp_path), [[*start, ("train", "inside", 6)], [("bad_label", 4)], [("bad_label", 6)]])


@pytest.mark.parametrize("step_on", [None, "driver"])
def test_a_write_through_a_view_that_compiled_code_has_made_counts(step_on, cluster, tmp_path):
    start = [("start", 93, "adagrad", "split", "trusting"), ("parallelize", "v", "gpipe", "first", step_on)]
    write = [("take", "variable", "weight", "all")], [("use_reference", "write", 0)], [("use_reference", "let_go", 0)]
    actions = [start, [("load", "state_dict")], [("backward", "first", 0.25)], *write, [("train", "inside", 6)], *write]
    replay(state.Arena(cluster(), tmp_path), actions)


@pytest.mark.parametrize("layout", ["split and chunked", "v"])
def test_pieces_in_one_loop(cluster, workers, tmp_path, layout):
    begin = [("start", 0, "adamw", "all", "sgd"), ("parallelize", layout, "gpipe", "first", None)]
    calls = [("backward", "twice", 0.25), ("accumulate", 3, "before"), ("evaluate", "eval", 5), ("train", "inside", 6)]
    crash = ("crash_between_pieces", "forward" if layout == "v" else "backward", 0)
    actions = [begin, [("toggle_pieces", "draws"), *calls], [crash], [("toggle_pieces", "draws"), *calls]]
    replay(state.Arena(cluster(), tmp_path, workers), actions)


def test_a_gradient_that_a_hook_keeps_does_not_follow_later_edits(cluster, tmp_path):
    start = [("start", 35, "decaying", "twice", "adaptive"), ("parallelize", "1x2", "1f1b", "list", "driver")]
    burst = [("hooked_backward", "keep", "all", "before", "penalty_before"), ("edit", "copy", "grad", "all")]
    replay(state.Arena(cluster(), tmp_path), [start, burst])


@pytest.mark.parametrize("first", ["momentum", "adamw"])
def test_an_emptied_state_shows_again_after_another_optimizer_has_stepped_on_nothing(first, cluster, tmp_path):
    begin = [("start", 1, first, "twice", "rmsprop"), ("parallelize", "2", "1f1b", "list", None)]
    emptied = [("load", "state_dict"), ("zero_grad", "model", True), ("step", "last")]
    replay(state.Arena(cluster(), tmp_path), [begin, emptied, [("train", "inside", 4)], [("train", "inside", 4)]])
