"""Calls that cannot run whole, whose Python runs in the script's process and whose modules run on the workers."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import planner
from planner.capture import capture
from planner.driver.piece_dispatch import PieceDispatcher
from planner.driver.placement import Placement
from tests.support.device import DEVICE, ON_A_CARD
from tests.support.parity import assert_same, compare, grads, hand_plan, sgd
from tests.support.tiny import numbers

pytestmark = pytest.mark.usefixtures("workers")


class Block(nn.Module):
    def __init__(self, gain=1.0, middle=nn.Tanh):
        super().__init__()
        self.up, self.middle, self.down, self.gain = nn.Linear(4, 6), middle(), nn.Linear(6, 4), gain

    def forward(self, x):
        return x + self.gain * self.down(self.middle(self.up(x)))


class Stack(nn.Module):
    """Blocks in a forward that draws from NumPy, and so is never captured."""

    def __init__(self, run=None, blocks=None):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.run = nn.ModuleList(blocks() if blocks else (Block() for _ in range(3))), run
        self.to(DEVICE, torch.float64)

    def forward(self, x):
        np.random.rand()
        if self.run:
            return self.run(self.blocks, x)
        for block in self.blocks:
            x = block(x)
        return x


def fit(model, optimizer, steps=3, rows=4):
    losses = []
    for seed in range(steps):
        optimizer.zero_grad()
        (loss := model(numbers(rows, 4, seed=seed)).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.fixture(scope="module")
def plan(cluster):
    """For a `Stack`: a cut inside its second block, and replicas after that."""
    model = Stack()
    with mock.patch.object(np.random, "rand", lambda: 0):
        return hand_plan(model, (numbers(4, 4),), cluster(), [["w0"], ["w1", "w2"]], cuts=[3])


@pytest.fixture
def same(cluster, plan):
    return lambda model, loop=fit, **options: compare(model, loop, cluster(), **{"plan": plan} | options)


def counted_traces():
    return mock.patch.object(capture, "_trace", wraps=capture._trace)


@contextlib.contextmanager
def traffic():
    """Gives the names of the values that the block fetches, and the kinds of the steps that it sends."""
    fetched, sent, read, send = [], [], PieceDispatcher.read, PieceDispatcher.send

    def reading(self, keys):
        fetched.extend(name for _, name in keys)
        return read(self, keys)

    def sending(self, steps, **how):
        sent.extend(type(step).__name__ for step in steps)
        return send(self, steps, **how)

    with mock.patch.object(PieceDispatcher, "read", reading), mock.patch.object(PieceDispatcher, "send", sending):
        yield fetched, sent


def test_one_plan_covers_all_pieces_and_no_activation_visits_the_script(cluster):
    seen = []

    def loop(model, optimizer):
        losses = fit(model, optimizer, steps=1)
        no_snapshot = mock.patch("planner.driver.journal.Journal.due", return_value=False)
        with (
            no_snapshot,
            traffic() as (fetched, sent),
            mock.patch.object(Placement, "read", side_effect=AssertionError),
        ):
            losses += fit(model, optimizer, steps=1)
        seen[:] = fetched, sent
        return losses

    with counted_traces() as traces:
        pipe, notes = compare(Stack(), loop, cluster(2), stages=2)
    assert [layer.name for layer in pipe.plan.profile.layers] == [
        f"blocks.{i}.{n}" for i in "012" for n in ("up", "down")
    ]
    assert (len(pipe.plan.stages), pipe.plan.profile.mode) == (2, "outputs")
    assert len(seen[0]) == 1 and seen[1] == ["PieceForward"] * 3 + ["PieceBackward"] * 3
    assert traces.call_count == 3, "The model, the block whose input needs no gradient, and all others."
    [note] = notes
    assert "runs in 3 pieces" in note


def test_layerdrop_is_planned_with_the_blocks_that_the_first_call_drops(cluster):
    def dropping(blocks, x):
        for block in blocks:
            x = x if torch.rand([]) < 0.5 else x + block(x).tanh()
        return x

    class Dropping(Stack):
        def forward(self, x):
            return dropping(self.blocks[1:], self.blocks[0](x))

    model = Dropping(blocks=lambda: (Block() for _ in range(5)))
    with counted_traces() as traces:
        pipe, _ = compare(model, lambda *pair: fit(*pair, steps=8), cluster(2), stages=2)
    assert len(pipe.plan.profile.layers) == 10 and traces.call_count == 3


def test_blocks_that_differ_in_what_they_read_share_no_capture(same):
    same(Stack(blocks=lambda: [Block(), Block(gain=1.0001), Block(middle=nn.SiLU)]))


@pytest.mark.skipif(ON_A_CARD, reason="the closed model would stay in the host's memory, which `compare` rules out")
def test_a_model_that_fits_on_no_one_device(cluster):
    def blocks():
        return (nn.Sequential(nn.Linear(4, 2**15), nn.Tanh(), nn.Linear(2**15, 4)) for _ in range(4))

    model = Stack(lambda blocks, x: nn.Sequential.forward(blocks, x) / 1e3, blocks)
    nbytes = 3 * sum(p.nbytes for p in model.parameters())
    pipe, _ = compare(
        model, lambda *pair: fit(*pair, steps=2, rows=2), cluster(2, memory=int(0.8 * nbytes)), offload=False
    )
    assert len(pipe.plan.devices) == 2


def twice(blocks, x):
    return blocks[2](blocks[0](blocks[1](blocks[0](x))))


def skipping(blocks, x):
    first = blocks[0](x)
    return blocks[2](blocks[1](first) + 2 * first) - first


def in_place(blocks, x):
    x = blocks[0](x)
    x[:, 0] = 1
    x = blocks[1](x.relu_())
    return blocks[2](x.t().contiguous().t().clone()).mul_(2)


def detached(blocks, x):
    with torch.no_grad():
        teacher = blocks[1](blocks[0](x))
    return blocks[2](blocks[0](x)) - teacher + blocks[1](x).detach()


def checkpointed(reentrant):
    def run(blocks, x):
        x = blocks[0](x)
        for block in blocks[1:]:
            x = checkpoint(lambda x, block=block: block(x.sin()).cos(), x, use_reentrant=reentrant)
        return x

    return run


@pytest.mark.parametrize("run", [twice, skipping, in_place, detached, checkpointed(False), checkpointed(True)])
def test_python_between_the_pieces(same, run):
    same(Stack(run))


def test_a_gradient_that_is_added_to_another_has_nothing_run_twice(same):
    def loop(model, optimizer):
        fit(model, optimizer, steps=1)
        with traffic() as (fetched, sent):
            fit(model, optimizer, steps=1)
        assert (len(fetched), sent.count("PieceForward"), sent.count("PieceBackward")) in [(0, 0, 0), (1, 3, 3)]

    with mock.patch("planner.driver.journal.Journal.due", return_value=False):
        same(Stack(skipping), loop)


def test_longer_rows_than_the_plan_holds_have_it_made_again(cluster):
    def blocks():
        return (nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 4)) for _ in range(4))

    def loop(model, optimizer):
        for length in (8, 8, 600, 600, 8):
            optimizer.zero_grad()
            (model(numbers(4, length, 4)).square().mean() / 10).backward()
            optimizer.step()

    pipe, _ = compare(Stack(blocks=blocks), loop, cluster(2, memory="24MiB"), stages=2)
    assert any(stage.recompute for stage in pipe.plan.stages)


def test_loops_around_pieces(same):
    def loop(model, optimizer):
        seen = fit(model, optimizer, steps=1)
        x = numbers(5, 4).requires_grad_()
        first, second = model(x).sum(), model(numbers(3, 4, seed=1)).square().sum()
        seen += torch.autograd.grad(first, x, retain_graph=True)
        (first * second).backward(retain_graph=True)
        seen += torch.autograd.grad(first, model.blocks[1].up.weight, retain_graph=True)
        seen += [grads(model), x.grad.clone()]
        first.backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.backward()
        model(x).sum()
        seen.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        model.blocks[1].up.requires_grad_(False)
        seen += fit(model, optimizer, steps=1)
        with torch.inference_mode():
            return seen, model.eval()(numbers(7, 4))

    same(Stack(), loop)


def test_a_backward_after_the_step_is_refused(same):
    def loop(model, optimizer):
        late = model(numbers(4, 4)).sum()
        fit(model, optimizer, steps=1)
        with pytest.raises((RuntimeError, planner.CaptureError), match=r"inplace operation|weights changed"):
            late.backward()
        optimizer.zero_grad()

    same(Stack(), loop)


def test_pieces_that_change_buffers_mix_samples_alias_or_are_tied(cluster):
    class Centred(nn.Linear):
        def forward(self, x):
            return F.linear(x - x.mean(0), self.weight, self.bias)

    class Viewing(nn.Linear):
        def forward(self, x):
            return x[:, :2], super().forward(x)

    def blocks():
        first, last = nn.Linear(4, 4), nn.Linear(4, 4)
        last.weight = first.weight
        return [first, nn.BatchNorm1d(4), nn.ReLU(inplace=True), Centred(4, 4), Viewing(4, 4), last]

    def run(blocks, x):
        x = blocks[3](blocks[2](blocks[1](blocks[0](x))))
        view, y = blocks[4](whole := x * 2)
        y = y.detach().clone()
        view += 1
        return blocks[5](whole + y)

    compare(Stack(run, blocks), fit, cluster(2), stages=2)


def test_an_error_of_a_piece_is_raised_by_its_call(same):
    class Solving(Block):
        def forward(self, x):
            return super().forward(x) + torch.linalg.inv(self.up(x)[:, :1, None] * 0 + x[:, :1, None])[:, 0]

    def loop(model, optimizer):
        fit(model, optimizer, steps=1)
        with pytest.raises(torch.linalg.LinAlgError):
            model(numbers(4, 4) * 0)
        return fit(model, optimizer, steps=1)

    same(Stack(blocks=lambda: [Solving(), Block(), Block()]), loop)


class Whole(Stack):
    def forward(self, x):
        return nn.Sequential.forward(self.blocks, x)


def test_hooks_of_every_kind_come_and_go(same):
    def loop(model, optimizer):
        seen, (first, second, third) = [], model.blocks
        every = nn.modules.module

        def note(*values):
            seen.extend(each.detach().clone() for each in values if each is not None)

        def on_tensors(_, __, output):
            output.retain_grad()
            output.register_hook(lambda gradient: gradient * 2)
            kept.append(output)

        for register in [
            lambda: second.register_forward_pre_hook(
                lambda _, inputs: inputs[0] * np.float64(inputs[0].tolist()[0][0])
            ),
            lambda: second.up.register_full_backward_hook(lambda _, i, o: note(*i, *o) or (i[0] / 2,)),
            lambda: third.register_full_backward_pre_hook(lambda _, o: note(*o) or (o[0].flip(0),)),
            lambda: second.down.register_backward_hook(lambda _, i, o: note(*(g.cpu() for g in (*i, *o)))),
            lambda: first.register_forward_hook(on_tensors),
            lambda: every.register_module_forward_hook(lambda _, __, output: note(output)),
            lambda: every.register_module_full_backward_hook(lambda _, __, o: note(*o)),
        ]:
            kept = []
            seen += fit(model, optimizer, steps=1)
            with register():
                seen += fit(model, optimizer, steps=2)
            note(*kept, *(each.grad for each in kept))
        with traffic() as (_, sent):
            fit(model, optimizer, steps=1)
        assert not sent, "Without hooks it runs whole again."
        return seen

    try:
        same(Whole(), loop)
    finally:
        nn.modules.module._global_is_full_backward_hook = None


def test_a_counter_that_is_branched_on_is_captured_only_a_few_times(same):
    class Counting(Whole):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * (2 if self.calls % 3 else 1)

    class Scheduled(Whole):
        def forward(self, x):
            return super().forward(x) * self.scale

    def scheduled(model, optimizer):
        for step in range(8):
            model.scale = 1 / (1 + step)
            fit(model, optimizer, steps=1)

    for model, loop in (Counting(), lambda *pair: fit(*pair, steps=8)), (Scheduled(), scheduled):
        with counted_traces() as traces:
            same(model, loop)
        assert traces.call_count <= 5 + ON_A_CARD  # What fails on the host is tried on the card too.


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_of_a_piece(cluster, reentrant):
    """The output is linear in the input, so the gradient tells which masks the backward had."""

    def blocks():
        return (nn.Sequential(nn.Linear(4, 4, bias=False), nn.Dropout(0.3)) for _ in range(2))

    def run(blocks, x):
        return checkpoint(blocks[1], checkpoint(blocks[0], x, use_reentrant=reentrant), use_reentrant=reentrant)

    model = Stack(run, blocks)
    with (
        pytest.warns(planner.PlannerWarning),
        planner.parallelize(model, sgd(model.parameters()), cluster(2), stages=2),
    ):
        totals = []
        for _ in range(2):
            (total := model(x := numbers(16, 4).requires_grad_()).sum()).backward()
            assert_same((x.grad * x).sum(), total)
            totals.append(total.item())
    assert totals[0] != totals[1]


def test_faults_between_the_pieces_lose_nothing(cluster, workers):
    def kill(index):
        if killing:
            workers[index].kill()

    def run(blocks, x):
        x = blocks[1](blocks[0](x))
        if moment == "forward":
            kill(2)
        if moment == "backward":
            x.register_hook(lambda _: kill(1))
        features.append(x)
        return blocks[3](blocks[2](x))

    def loop(model, optimizer):
        nonlocal moment, killing
        killing, features[:] = "forward" in vars(model), []
        for moment in ("", "forward", "", "backward", ""):  # noqa: B007
            fit(model, optimizer, steps=1)
        return [each.detach() + 0 for each in features]

    moment, killing, features = "", False, []
    model = Stack(run, lambda: [Block(), nn.BatchNorm1d(4), Block(), Block()])
    _, notes = compare(model, loop, cluster(), stages=3, wait_for_devices=0)
    assert sum("No work was lost" in note for note in notes) == 2


def test_a_second_derivative_through_pieces(same):
    def loop(model, optimizer):
        fit(model, optimizer, steps=1)
        [gradient] = torch.autograd.grad(model(x := numbers(4, 4).requires_grad_()).sum(), x, create_graph=True)
        gradient.square().sum().backward()
        optimizer.step()

    same(Stack(), loop)


def test_a_piece_that_cuts_a_table_to_its_rows_gives_each_its_own_entry(same):
    """The last entries are alike, so a comparison on a few rows shows nothing."""

    class Masking(Block):
        def forward(self, x, mask):
            return super().forward(x) * mask.flatten()[-x.shape[0] :, None]

    def run(blocks, x):
        mask = (torch.arange(12, device=x.device) > 5).to(x).view(3, 4)
        return blocks[2](blocks[1](blocks[0](x), mask))

    same(Stack(run, lambda: [Block(), Masking(), Block()]), lambda *pair: fit(*pair, steps=1, rows=8))


def test_a_module_that_runs_here_among_pieces_is_named_once(cluster):
    class Reading(nn.Linear):
        def forward(self, x):
            return (y := super().forward(x)) * y.detach().cpu().numpy().any().item()

    model = Whole(blocks=lambda: [Block(), Reading(4, 4)])
    _, [note] = compare(model, lambda *pair: fit(*pair, steps=2), cluster(1), on_driver="blocks.1")
    assert note.startswith("Module blocks.1 runs in the script's own process")


def test_the_first_step_runs_the_scripts_python_and_changes_buffers_once(cluster):
    def loop(model, optimizer):
        np.random.seed(0)
        calls = []
        model.blocks[0].up.register_forward_hook(lambda *_: calls.append(np.random.rand()))
        return fit(model, optimizer, steps=1), calls, np.random.rand()

    compare(Stack(blocks=lambda: [Block(), nn.BatchNorm1d(4)]), loop, cluster(1))


def test_an_opened_module_whose_own_weights_do_not_fit_here_is_refused(cluster):
    model = Stack(lambda blocks, x: blocks[0](x) @ model.table)
    model.table = nn.Parameter(torch.ones(4, 2**10, dtype=torch.float64, device=DEVICE))
    with (
        planner.parallelize(model, sgd(model.parameters()), cluster(1)),
        mock.patch("planner.frontend.last_resort.free_bytes", return_value=2**15),
        pytest.raises(planner.CaptureError, match=r"64\.0 KiB for gradients, and this machine has 32\.0 KiB free"),
    ):
        model(numbers(4, 4))
