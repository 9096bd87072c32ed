"""Each way in which a capture could be wrong in silence is either right or refused."""

import copy
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from planner import CaptureError
from planner.capture import tree
from planner.capture.call import call_of, weights_of
from planner.capture.capture import capture
from planner.capture.source import LIBRARIES
from planner.program import compare
from planner.program.batch import PrePostGraph, run_in_process
from planner.program.compare import probe_gradients
from planner.program.torch_internals import is_fake
from tests.support import tiny, zoo
from tests.support.parity import assert_same
from tests.support.tiny import Custom, numbers

X, LABELS = numbers(6, 4), torch.tensor([0, -100, -100, -100, 3, 1])


def captured(model, *args, options=None, **kwargs):
    return capture(call_of(model, model.forward, args, kwargs), **options or {})


def observe(model, run):
    outputs = run()
    return [*outputs, probe_gradients(outputs, weights_of(model))]


def run_cut(model, found, tensors, positions, size):
    program = found.chain.program(positions)
    symbols = program.interface.bind([tensor.shape for tensor in tensors])
    ends, weights = PrePostGraph(program, found.chain.trace.constants, found.device), weights_of(model)
    values = ends.start(tensors, symbols, weights.__getitem__)
    return observe(
        model, lambda: run_in_process(ends, weights, values, symbols, program.interface.split(symbols, size))
    )


def assert_exact(model, *args):
    """Cut everywhere, in micro-batches of several sizes."""
    found = captured(model, *args)
    expected = observe(model, lambda: tree.flatten(model(*args))[0])
    assert found.chain.division.program.interface.batch_symbols
    for size in (1, 4):
        assert_same(
            run_cut(model, found, tree.flatten(args)[0], [cut.position for cut in found.chain.cuts], size), expected
        )
    return found


@pytest.mark.parametrize("name", zoo.CASES)
def test_every_cut_gives_the_uncut_gradients(name):
    torch.manual_seed(0)
    case = zoo.CASES[name]
    model, batch = case.build().train(), case.batch(2, 5)
    batch.pop("target", None)
    found, tensors = captured(model, **batch), list(batch.values())
    expected = run_cut(model, found, tensors, [], 2)
    assert len(found.chain.cuts) >= 2
    for cut in found.chain.cuts:
        assert_same(run_cut(model, found, tensors, [cut.position], 2), expected, 1e-5)


def test_layers_carry_module_names_and_split_a_block():
    model = zoo.CASES["llama"].build()
    names = captured(model, **zoo.text(2, 5)).chain.layer_names()
    assert names[0] == "model.embed_tokens"
    assert [name.rpartition("..")[2] for name in names if ".layers.1." in name] == ["self_attn.o_proj", "mlp.down_proj"]


def shifted(m, x):
    base = m.a(x)
    view = base[:, 1:]
    other = m.b(x)
    view.mul_(other[:, 1:])
    return m.c(base)


def partly_without_gradient(m, x):
    with torch.no_grad():
        target = m.b(m.a(x))
    return F.mse_loss(m.chain(x), target)


def filled(m, x):
    losses = torch.zeros(2, dtype=x.dtype)
    losses[0], losses[1] = m.a(x).mean(), m.chain(x).square().sum()
    return losses.sum()


def masked_mean(m, x):
    keep = x[:, 0] > 0
    return (m.chain(x).sum(1) * keep).sum() / keep.sum()


def inner_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        hidden = m.b(m.a(x))
    return m.c(hidden)


WEIGHTS = torch.tensor([0.1, 1.0, 2.0, 5.0], dtype=torch.float64)
EXACT = {
    "a view written after a cut": shifted,
    "a value written after a cut": lambda m, x: m.c(m.a(x).relu_().mul(2).add_(m.b(x))),
    "a transposed value": lambda m, x: m.c(m.b(m.a(x).t().contiguous().t()).t().reshape(4, -1).t()),
    "an inner no_grad": partly_without_gradient,
    "an inner autocast": inner_autocast,
    "a loss filled in place": filled,
    "len": lambda m, x: m.chain(x.view(len(x), -1)).sum() / len(x),
    "a division by the batch size": lambda m, x: (m.chain(x) / x.shape[0]).sum(),
    "squeeze": lambda m, x: m.chain(x)[:, :1].squeeze(),
    "a test for a batch of one": lambda m, x: m.a(x) if x.shape[0] == 1 else m.chain(x),
    ".data": lambda m, x: m.c(m.b(x) * m.a(x).data),
    "a masked mean": masked_mean,
    "a mean over a selection": lambda m, x: m.chain(x)[x[:, 0] > 0].mean(),
    "inputs normalised over the batch": lambda m, x: m.chain((x - x.mean(0)) / x.std(0)),
    "inputs rolled along the batch": lambda m, x: m.chain(x + x.roll(1, 0)),
    "a root of a mean": lambda m, x: m.chain(x).square().mean().sqrt() + m.a(x).abs().max(),
    "a contrastive loss": lambda m, x: F.cross_entropy(m.a(x) @ m.chain(x).t(), torch.arange(x.shape[0])),
    "a penalty on a weight": lambda m, x: m.chain(x).mean() + m.a.weight.square().sum(),
    "a count of predictions": lambda m, x: m.chain(x).sum() / (m.a(x) > 0).sum(),
    "a distribution": lambda m, x: -torch.distributions.Normal(m.chain(x), m.a(x).exp(), False).log_prob(x).mean(),
    "the position in the batch": lambda m, x: m.c(m.a(x) + (torch.arange(x.shape[0])[:, None] > 4).double()),
    "windows": lambda m, x: m.c(m.a(x).view(-1, 2).view(-1, x.shape[1] // 2, 2).flatten(1)),
    "checkpointing": lambda m, x: checkpoint(m.chain, x, use_reentrant=False),
    "LayerDrop at rate 0": lambda m, x: x if torch.rand([]) < 0.0 else m.chain(x),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact(name):
    assert_exact(Custom(EXACT[name]), X)


@pytest.mark.parametrize(
    "options",
    [{}, {"weight": WEIGHTS}, {"reduction": "sum"}, {"weight": WEIGHTS, "label_smoothing": 0.1}, {"reduction": "none"}],
)
def test_losses_are_those_of_the_whole_batch(options):
    assert_exact(Custom(lambda m, x, y: F.cross_entropy(m.chain(x), y, **options)), X, LABELS)


def test_two_losses_with_their_own_counts_need_no_second_run():
    model = Custom(lambda m, x, y: F.cross_entropy(m.chain(x), y) + 3 * F.nll_loss(m.a(x), y.clamp(min=0)))
    found = assert_exact(model, X, LABELS)
    ends = PrePostGraph(found.chain.program([]), {}, found.device)
    seeds = ends.loss_seeds(ends.start([X, LABELS], found.symbols, None))
    assert sorted(seed.item() for seed in seeds.values()) == pytest.approx([1 / 3, 3 / 6])


def test_one_tensor_passed_twice_stays_two_inputs():
    model = Custom(lambda m, x, y: m.chain(x) - 2 * y)
    found, other = captured(model, X, X), numbers(6, 4, seed=1)
    assert_same(run_cut(model, found, [X, other], [], 2), observe(model, lambda: [model(X, other)]))


def test_inputs_without_a_batch_dimension_are_not_split():
    assert_exact(Custom(lambda m, mask, x: m.c(m.b(mask @ m.a(x)))), numbers(6, 6), numbers(6, 6, 4))
    assert_exact(Custom(lambda m, x, table: m.chain(x) @ m.a(table).t()), X, numbers(6, 4, seed=1))


def test_a_time_major_batch_is_found():
    found = assert_exact(Custom(lambda m, x: m.c(m.rnn(m.a(x))[0]), rnn=nn.GRU(4, 4)), numbers(3, 6, 4))
    assert list(found.chain.division.program.split_dims.values()) == [1]


def hooked(m, x):
    hidden = m.a(x)
    hidden.register_hook(lambda gradient: gradient.clamp(-1e9, 1e9))
    return m.b(hidden)


def counting(m, x):
    m.calls += 1
    return m.chain(x) * (2 if m.calls > 1000 else 1)


def stashing(m, x):
    m.penalty = m.a(x).sum()
    return m.chain(x)


CALLS = 0


def counting_globally(m, x):
    global CALLS
    CALLS += 1
    return m.chain(x) * CALLS


def swapping(m, x):
    hidden = m.a(x)
    return m.c(torch.where(torch.rand_like(hidden) < 0.1, hidden[torch.randperm(x.shape[0])], hidden))


def seeding(m, x):
    torch.manual_seed(0)
    return m.chain(x) * torch.rand(4)


OUTSIDE = nn.Linear(4, 4).double()
STRUCTURAL = {
    "a tensor hook": (hooked, r"register_hook.*test_capture.py:\d+"),
    "a buffer that reentrant checkpointing changes twice": (
        lambda m, x: checkpoint(lambda h: m.b(h) + m.average.add_(1), m.a(x), use_reentrant=True),
        "`average` under reentrant checkpointing",
    ),
    "reentrant checkpointing with new draws": (
        lambda m, x: checkpoint(F.dropout, m.a(x), use_reentrant=True, preserve_rng_state=False),
        "preserve_rng_state=False",
    ),
    "a counter": (counting, r"`Custom.calls`.*test_capture.py:\d+: m.calls.*training loop"),
    "a global counter": (counting_globally, "`CALLS`"),
    "a stored activation": (stashing, "`Custom.penalty`"),
    "random": (lambda m, x: m.chain(x) * (random.random() < 2), "`random`.*torch.rand"),
    "NumPy's random": (lambda m, x: m.chain(x) * np.random.rand(), "`random`"),
    "centred activations": (
        lambda m, x: m.c(m.a(x) - m.a(x).mean(0)),
        r"`mean`.*\.py:\d+.*microbatch_size=6",
    ),
    "a softmax over the batch": (lambda m, x: m.c(m.a(x).softmax(0)), "`softmax`.*combines samples"),
    "a rare swap between samples": (swapping, "`randperm`.*combines samples"),
    "a seed": (seeding, "seed or a generator"),
    "a trainable module from outside": (lambda m, x: OUTSIDE(m.chain(x)), "neither a parameter"),
    "a changed input": (lambda m, x: m.chain(x.mul_(2)), "changes an input in place"),
    "a file": (lambda m, x: m.chain(x) + torch.ops.aten.from_file("data", size=4), "from_file"),
}
NUMERICAL = {
    "Python state that reentrant checkpointing changes twice": (
        lambda m, x: checkpoint(counting, m, m.a(x), use_reentrant=True),
        "`Custom.calls` under reentrant checkpointing",
    ),
    "the size of the batch as a value": (lambda m, x: m.chain(x) + x.shape[0], "rest of the batch"),
    "another path under export": (
        lambda m, x: m.chain(x) * (1 + is_fake(x)),
        "another way when it is traced",
    ),
    "a test of the batch size": (
        lambda m, x: m.chain(x) if x.shape[0] > 5 else x,
        r"test_capture.py.*microbatch_size=6",
    ),
}


def refusable(forward):
    return Custom(forward, calls=0, average=nn.Buffer(torch.zeros(4)))


@pytest.mark.parametrize("name", STRUCTURAL | NUMERICAL)
def test_refused(name):
    forward, message = (STRUCTURAL | NUMERICAL)[name]
    for skip in [None, *["it is too large"] * (name in STRUCTURAL)]:
        model = refusable(forward)
        with pytest.raises(CaptureError, match=f"(?s){message}"):
            captured(model, X.clone(), options={"skip": skip})
        assert (model.calls, model.average.tolist(), hasattr(model, "penalty")) == (0, [0] * 4, False)


@pytest.mark.parametrize("name", ["centred activations", "a softmax over the batch"])
def test_the_way_out_works(name):
    model = refusable((STRUCTURAL | NUMERICAL)[name][0])
    plain, found = copy.deepcopy(model), captured(model, X, options={"microbatch_size": 6})
    assert_same(run_cut(model, found, [X], [], 6), observe(plain, lambda: [plain(X)]))


@pytest.mark.parametrize("skip", [None, "it is too large"])
def test_a_branch_on_an_activation_or_on_chance_is_captured_with_its_condition(skip):
    model = Custom(lambda m, x: x if torch.rand([]) < 1e-9 else m.b(x) if m.a(x).sum() > 1e9 else m.c(x))
    branches = captured(model, X, options={"skip": skip}).chain.trace.branches
    assert (branches.answers, branches.by_chance, branches.late) == ((False, False), (0,), (1,))


def test_hooks():
    model, seen = Custom(lambda m, x: m.chain(x)), []
    model.b.register_forward_hook(lambda module, inputs, output: output * 2)
    assert_exact(model, X)
    for register, message in [
        (lambda: model.b.register_full_backward_hook(lambda *_: None), "Module b has a backward hook"),
        (lambda: model.b.bias.register_hook(lambda gradient: gradient), "b.bias has a gradient hook"),
        (lambda: model.b.register_forward_hook(lambda module, inputs, output: seen.append(output)), "`seen"),
    ]:
        with register(), pytest.raises(CaptureError, match=message):
            captured(model, X)
    assert not seen


def test_a_fixed_batch_size_runs_whole_and_says_so():
    found = captured(Custom(lambda m, x: torch.stack([m.chain(row) for row in x])), X)
    assert not found.chain.division.program.interface.batch_symbols
    assert "fixes the batch size at 6" in found.notes[0]


def test_guards_tell_which_shapes_a_capture_holds_for():
    found = captured(Custom(lambda m, x: m.chain(x) if x.shape[1] > 5 else x), numbers(4, 7, 4))
    holds = [
        found.chain.trace.interface.bind([shape]) is not None for shape in [(9, 6, 4), (4, 5, 4), (1, 7, 4), (4, 7, 3)]
    ]
    assert holds == [True, False, False, False]


def test_a_capture_leaves_weights_buffers_and_random_state_alone():
    model = Custom(lambda m, x: F.dropout(m.norm(m.chain(x))), norm=nn.BatchNorm1d(4))
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = captured(model, X)
    assert_same((model.state_dict(), torch.get_rng_state()), before, 0)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert set(found.chain.program([]).updates) == {"norm.running_mean", "norm.running_var", "norm.num_batches_tracked"}


SETTINGS = types.SimpleNamespace(gain=1.0)


class Base(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.layer, self.teachers = (
            nn.Linear(4, 4).double(),
            [nn.Sequential(nn.Linear(4, 4)).double().requires_grad_(False)],
        )
        self.array, self.names = np.ones(1), set()

    def scaled(self, x):
        return x * SETTINGS.gain * float(self.array[0]) * (1 + len(self.names)) * tiny.WIDTH

    def forward(self, x, other):
        return self.scaled(self.layer(x)) + self.shift + self.teachers[0](x) + other(x)


class Derived(Base):
    def forward(self, x, other):
        return super().forward(x, other)


def test_the_watch_has_no_limit_of_depth_or_size():
    inner, model = types.SimpleNamespace(gain=1.0), Custom(lambda m, x: m.chain(x) * m.deep[0][0][0][0][0][0].gain)
    model.deep, model.long, model.large = [[[[[[inner]]]]]], [0.0] * 20_000, np.zeros(2**24 + 1, np.uint8)
    call = call_of(model, model.forward, (X,), {})
    for change in (
        lambda: vars(inner).update(gain=2.0),
        lambda: model.long.__setitem__(-1, 1.0),
        lambda: model.large.put(-1, 1),
    ):
        watch = call.watch()
        assert watch.change() is None
        change()
        assert watch.change() is not None


def test_the_globals_of_a_library_s_function_that_has_run_are_watched():
    library = {"__name__": "library", "GAIN": 1.0, "UNUSED": 1.0}
    exec(compile("def gain(): return GAIN", f"{LIBRARIES[0]}/library.py", "exec"), library)
    model = Custom(lambda m, x: m.chain(x) * m.gain(), gain=library["gain"])
    capture(call := call_of(model, model.forward, (X,), {}))
    watch, library["UNUSED"] = call.watch(only_read=True), 2.0
    assert watch.change() is None
    library["GAIN"] = 2.0
    assert watch.change() == "library.GAIN"


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_hides_no_small_difference(autocast, monkeypatch):
    monkeypatch.setattr("planner.capture.handovers.Handovers.first_difference", lambda *_: None)  # By values alone.

    def half(forward):
        model = Custom(forward, norm=nn.LayerNorm(4)).to(torch.float32 if autocast else torch.bfloat16)
        with torch.autocast("cpu", enabled=autocast):
            return captured(model, X.to(model.a.weight.dtype))

    assert half(
        lambda m, x: m.chain(m.norm(m.chain(x)).mul_(3)).square().mean()
    ).chain.division.program.interface.batch_symbols
    with pytest.raises(CaptureError, match="does not compute what"):
        half(lambda m, x: m.chain(x) * (1 + 0.01 * is_fake(x)))
    with pytest.raises(CaptureError, match="rest of the batch"):
        half(lambda m, x: m.chain(x) + 0.002 * x.shape[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_tight_where_memory_is_short(dtype, monkeypatch):
    monkeypatch.setattr("planner.capture.sample.free_bytes", lambda _: 0)
    monkeypatch.setattr("planner.capture.sample._WORTH_A_FILE_BYTES", 256)
    monkeypatch.setattr("planner.capture.check._WHOLE_GRADIENTS_BYTES", 0)
    monkeypatch.setattr("planner.program.compare._MOST_WIDENED_BYTES", 8)
    monkeypatch.setattr("planner.program.widening._MOST_WIDENED_BYTES", 8)
    monkeypatch.setitem(compare._TOLERANCES, torch.float32, 1e-4)
    model = Custom(lambda m, ids: m.chain(m.table(ids)).square().mean(), table=nn.Embedding(9, 4)).to(dtype)
    assert captured(model, torch.arange(120).view(6, 20) % 9).chain.division.program.interface.batch_symbols


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_gives_what_its_path_for_inference_does(aligned):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4)).double().eval()
    x, padding = numbers(6, 3, 4), torch.arange(3) > torch.arange(6)[:, None]
    with torch.no_grad():
        found = captured(model, x, src_key_padding_mask=padding)
        padding[-1, 0] = not aligned
        assert_same(run_cut(model, found, [x, padding], [], 2)[0], model(x, src_key_padding_mask=padding))


def test_state_that_the_loop_changes_is_seen_wherever_it_is(monkeypatch):
    model, other = Derived(), nn.Linear(4, 4).double().requires_grad_(False)
    call = call_of(model, model.forward, (X, other), {})
    outside = capture(call).chain.trace.outside
    for change in [
        lambda: monkeypatch.setattr(SETTINGS, "gain", 2.0),
        lambda: monkeypatch.setattr(Base, "shift", 1.0),
        lambda: monkeypatch.setattr(tiny, "WIDTH", 9),
        lambda: model.array.fill(3),
        lambda: model.names.add("x"),
        lambda: model.teachers[0][0].weight.data.mul_(2),
        lambda: other.bias.data.zero_(),
    ]:
        watch = call.watch(outside)
        model.layer.weight.data.mul_(2)
        assert watch.change() is None
        change()
        assert watch.change() is not None
