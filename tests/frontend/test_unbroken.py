"""What looks like a graph break, and is captured whole and in micro-batches."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import planner
from planner.frontend.graph_cache import GraphCache
from tests.support.device import DEVICE
from tests.support.parity import adamw, assert_same, compare, hand_plan, sgd
from tests.support.tiny import Custom, numbers
from tests.support.workers import revive

pytestmark = pytest.mark.usefixtures("workers")

SHAPES = [(6, 5), (6, 7), (4, 3), (5, 5)]


@pytest.fixture
def whole(cluster):
    """Compare a loop with plain PyTorch on a stage and two replicas. Gives the captures, each of the whole model."""

    def run(model, loop, groups=(["w0"], ["w1", "w2"]), **options):
        like = model if hasattr(model, "norm") else Custom(Custom.chain)
        plan = hand_plan(like, (numbers(6, 5, 4),), cluster(), groups)
        with mock.patch.object(GraphCache, "add", autospec=True, side_effect=GraphCache.add) as add:
            assert compare(model, loop, cluster(), **{"plan": plan} | options)[1] == []
        graphs = [call.args[1] for call in add.call_args_list]
        assert all(each.whole.interface.batch_symbols and "c.weight" in each.keys for each in graphs)
        return graphs

    return run


def train(model, optimizer, extra=lambda: 0, shapes=SHAPES):
    losses = []
    for seed, shape in enumerate(shapes):
        optimizer.zero_grad()
        (loss := model(numbers(*shape, 4, seed=seed)).square().mean() + extra()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def reentrant(function, *args):
    return checkpoint(function, *args, use_reentrant=True)


def nested_output(m, x):
    hidden, [other] = reentrant(lambda h: (m.b(h), [m.b(h * 2)]), m.a(x))
    return m.c(hidden * other)


def constant_output(m, x):
    hidden, ones = reentrant(lambda h: (h.tanh(), torch.ones_like(h)), m.a(x))
    return m.c(hidden + reentrant(m.b, ones))


CHECKPOINTS = {
    "an argument with a gradient": lambda m, x: m.c(reentrant(m.b, m.a(x))),
    "none with a gradient": lambda m, x: m.c(reentrant(m.b, reentrant(m.a, x))),
    "one that is told to need one": lambda m, x: m.c(reentrant(m.b, m.a(x).detach().requires_grad_())),
    "one inside another": lambda m, x: reentrant(lambda h: m.c(reentrant(m.b, h)), m.a(x)),
    "an output in a list": nested_output,
    "an output that is constant": constant_output,
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_reentrant_checkpointing_gives_its_own_gradients(name, whole):
    assert len(whole(Custom(CHECKPOINTS[name]), train)) == 1


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointed_noise_under_autocast(use_reentrant, cluster):
    def forward(m, x):
        return m.c(checkpoint(lambda h: m.b(h) + noise(h, 1, 1), m.a(x), use_reentrant=use_reentrant))

    def loop(model, _):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(numbers(6, 5, 4).float()).float().square().mean()
        loss.backward()

    plan = hand_plan(Custom(Custom.chain).float(), (numbers(6, 5, 4).float(),), cluster(2), [["w0"], ["w1"]])
    assert compare(Custom(forward).float(), loop, cluster(2), plan=plan, tolerance=0.02)[1] == []


def test_python_that_reentrant_checkpointing_runs_twice_does_run_twice(cluster):
    def loop(model, optimizer):
        sizes = []
        with model.b.register_forward_hook(lambda module, inputs, output: sizes.append(output.detach().norm())):
            return train(model, optimizer, shapes=SHAPES[:2]), sizes

    compare(Custom(CHECKPOINTS["an argument with a gradient"]), loop, cluster(2))


def noise(hidden, low, high):
    bound = 2 / torch.sqrt(torch.tensor(hidden.size(0) * hidden.size(1)))
    return torch.zeros_like(hidden).uniform_(low * bound, high * bound)


NUMBERS = {
    "sizes": lambda m, x, h: noise(h, 1, 1),
    "an input": lambda m, x, h: torch.empty_like(h).normal_(x.mean().item(), std=x.new_zeros(())),
    "a weight": lambda m, x, h: torch.empty_like(h).normal_(m.a.bias.detach().sum(), 0.0),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_plain_float_that_follows_from(name, whole):
    added = NUMBERS[name]
    assert len(whole(Custom(lambda m, x: m.c(m.b(hidden := m.a(x)) + added(m, x, hidden))), train)) == 1


def test_noise_has_the_bounds_of_each_batch(cluster):
    model = Custom(lambda m, x: m.chain(x) * 0 + noise(x, -1, 1))
    plan = hand_plan(model, (numbers(6, 5, 4),), cluster(2), [["w0"], ["w1"]])
    with planner.parallelize(model, cluster=cluster(2), plan=plan):
        for rows, length in ((8, 50), (4, 400)):
            drawn = model(numbers(rows, length, 4)) * (rows * length) ** 0.5 / 2
            assert -1 <= drawn.min() < -0.98 and 0.98 < drawn.max() <= 1 and not drawn[:2].equal(drawn[2:4])


@pytest.mark.parametrize("groups", [[["w0"], ["w1"]], [["w0", "w1"]]])
def test_batch_norm_without_a_momentum(groups, whole):
    def loop(model, optimizer):
        train(model, optimizer, shapes=SHAPES[:2])
        torch.optim.swa_utils.update_bn(list(numbers(3, 6, 5, 4)), model)
        model.norm.momentum = None
        return train(model, optimizer)

    model = Custom(lambda m, x: m.c(m.norm(m.b(m.a(x)).mT).mT), norm=nn.BatchNorm1d(4))
    assert len(whole(model, loop, groups)) <= 3


def counting(m, x):
    hidden = m.b(m.a(x))
    m.total.add_(F.one_hot(hidden.argmax(-1), 4).sum((0, 1)))
    return m.c(hidden)


def centring(m, x):
    hidden = m.b(m.a(x))
    result = m.c(hidden - m.total)
    m.total.data.mul_(0.5).add_(hidden.detach().mean((0, 1)))
    return result


def assigning(m, x):
    hidden = m.b(m.a(x))
    m.total = m.total + hidden.detach().sum((0, 1))
    return m.c(hidden)


@pytest.mark.parametrize("forward", [counting, centring, assigning])
def test_a_buffer_gets_a_sum_over_the_whole_batch(forward, whole):
    def loop(model, optimizer):
        with torch.no_grad():
            seen = [model(numbers(6, 5, 4))]
        for _ in range(2):
            seen += [train(model, optimizer), model.total.clone()]
            model.total.mul_(0.1)
        return seen

    assert len(whole(Custom(forward, total=nn.Buffer(torch.zeros(4))), loop)) == 2


@pytest.mark.parametrize("forward", [counting, assigning])
def test_a_checkpoint_has_no_sums_of_an_unfinished_step(forward, cluster, tmp_path):
    model, other = (Custom(forward, total=nn.Buffer(torch.zeros(4))) for _ in range(2))
    plan = hand_plan(Custom(Custom.chain), (numbers(6, 5, 4),), cluster(2), [["w0"], ["w1"]])
    with planner.parallelize(model, optimizer := sgd(model.parameters()), cluster(2), plan=plan, checkpoint=tmp_path):
        train(model, optimizer)
        total = model.total.clone()
        for seed in range(2):
            model(numbers(6, 5, 4, seed=seed)).sum().backward()
    with planner.parallelize(other, sgd(other.parameters()), cluster(2)) as pipe:
        assert pipe.load(tmp_path) == {"step": len(SHAPES)}
    assert other.total.equal(total) and not model.total.equal(total)


def test_a_buffer_that_the_workers_had_comes_back_for_its_sum(whole):
    def loop(model, optimizer):
        train(model.eval(), optimizer, shapes=SHAPES[:1])
        return train(model.train(), optimizer), train(model.eval(), optimizer)

    def forward(m, x):
        return centring(m, x) if m.training else m.c(m.b(m.a(x)) - m.total)

    whole(Custom(forward, total=nn.Buffer(torch.ones(4))), loop)


@pytest.mark.parametrize(("place", "most"), [("dict", 2), ("emptied dict", 1), ("new dict", 2), ("list", 1)])
def test_a_hook_collects_features_with_their_gradients(place, most, whole):
    def loop(model, optimizer):
        features = [] if place == "list" else {}

        def collect(module, inputs, output):
            features.append(output) if place == "list" else features.update(hidden=output)

        def penalty():
            nonlocal features
            hidden = features[-1 if place == "list" else "hidden"]
            if place == "new dict":
                features = {}
            elif place != "dict":
                features.clear()
            return hidden.sin().mean()

        with model.b.register_forward_hook(collect):
            return train(model, optimizer, penalty, 2 * SHAPES)

    assert len(whole(Custom(Custom.chain), loop)) == most


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.change = base, nn.Parameter(0.1 * numbers(4, 4))

    def forward(self, x):
        return self.base(x) + F.linear(x, self.change)


def widen(model):
    for parameter in model.c.parameters():
        parameter.data = torch.cat([parameter.data, parameter.data[:2] / 2])


def new_head(model):
    torch.manual_seed(2)
    model.c = nn.Linear(4, 7).to(DEVICE, torch.float64)


def adapt(model):
    model.a, model.b = Adapted(model.a), Adapted(model.b)


def merge(model):
    model.b.base.weight.data += model.b.change.data
    model.b = model.b.base


class OnTheDriver(torch.optim.SGD):
    def step(self):
        super().step()


@pytest.mark.parametrize(
    ("changes", "optimizer", "given"),
    [([widen, adapt], adamw, False), ([new_head, adapt, merge], sgd, True), ([widen], OnTheDriver, True)],
)
def test_parameters_change_between_steps(changes, optimizer, given, cluster, workers, tmp_path):
    def loop(model, made):
        seen, piped = [train(model, made, shapes=SHAPES[:2])], model is twin
        for change in changes:
            change(model)
            made = optimizer(model.parameters())
            with torch.no_grad():
                seen.append(model(numbers(6, 5, 4)))
            seen.append(train(model, made, shapes=SHAPES[:2]))
            assert not piped or (len(pipe.plan.stages), pipe.plan is first) == (2, given)
        if piped:
            pipe.save(tmp_path)
            train(model, made, shapes=SHAPES[:1])
            pipe.load(tmp_path)
            workers[1].kill()
            revive(workers)
        return seen, train(model, made), {key: value.clone() for key, value in model.state_dict().items()}

    plain, twin = Custom(Custom.chain), Custom(Custom.chain)
    expected = loop(plain, optimizer(plain.parameters()))
    first = hand_plan(twin, (numbers(6, 5, 4),), cluster(2), [["w0"], ["w1"]]) if given else None
    recovered = pytest.warns(planner.PlannerWarning, match="No work was lost")
    with recovered, planner.parallelize(twin, cluster=cluster(2), plan=first, stages=2) as pipe:
        assert_same(loop(twin, optimizer(twin.parameters())), expected)


def test_a_checkpoint_is_written_after_a_last_change(cluster, tmp_path):
    model = Custom(Custom.chain)
    plan = hand_plan(model, (numbers(6, 5, 4),), cluster(2), [["w0"], ["w1"]])
    with planner.parallelize(model, optimizer := sgd(model.parameters()), cluster(2), plan=plan, checkpoint=tmp_path):
        train(model, optimizer)
        adapt(model)
    adapt(other := Custom(Custom.chain))
    with planner.parallelize(other, cluster=cluster(2)) as pipe:
        pipe.load(tmp_path)
    assert_same(other.state_dict(), model.state_dict())
