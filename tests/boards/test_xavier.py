"""What a worker does, on Python 3.8 and torch 2.1, beside a current worker and against plain PyTorch."""

import subprocess
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import planner
from tests.frontend.test_generate import generate, gpt2
from tests.frontend.test_models import SHAPES, training
from tests.support import tiny, zoo
from tests.support.loops import state
from tests.support.loops.machine import replay
from tests.support.parity import adamw, compare, hand_plan
from tests.support.workers import Worker, cluster_of

IMPORT_ALL = """
import importlib, pathlib, sys, planner, torch
from planner.protocol.link_messages import Message, _fields
root = pathlib.Path(planner.__file__).parent
for folder in ("worker", "protocol", "program", "schedule", "spec"):
    for path in (root / folder).rglob("[a-z]*.py"):
        importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
for name in Message._classes:
    _fields(name)[1].validator.title
print(sys.version[:3], torch.__version__[:3], root)
"""


def on_the_board(board, *words):
    return subprocess.run([board.python, "-I", *words], capture_output=True, text=True, timeout=120)


def test_up_installs_a_worker_and_leaves_out_what_needs_a_later_python(board):
    assert "with its own torch 2.1" in board.said and "The cluster is ready" in board.said
    assert "is too old for" in board.said and "pip cannot" not in board.said
    done = on_the_board(board, "-c", IMPORT_ALL)
    assert done.stdout.startswith(f"3.8 2.1 {board.python.parents[1]}"), done.stderr


@pytest.mark.parametrize("words", [("-m", "planner", "launch", "x.py"), ("-c", "from planner import parallelize")])
def test_a_driver_is_told_that_it_needs_a_later_python(board, words):
    done = on_the_board(board, *words)
    assert done.returncode == 1 and "All else needs Python 3.10 or later" in done.stderr.splitlines()[-1]


def test_gpt2_trains_and_generates(mixed):
    case = zoo.CASES["gpt2"]

    def loop(model, optimizer):
        losses = training(case, SHAPES)(model.train(), optimizer)
        return losses, generate(model.eval()), generate(model, num_beams=2)

    model = gpt2()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    pipe, told = compare(model, loop, mixed, tolerance=1e-6, stages=2, microbatch_size=2)
    assert set(pipe.plan.devices) == {"old", "new"} and not told


@pytest.mark.parametrize("name", ["gpt2", "grouped llama"])
def test_every_layer_runs_on_the_board_in_float32(name, mixed):
    llama = zoo.hf(
        "LlamaForCausalLM", "LlamaConfig", **zoo.WORDS | {"num_attention_heads": 4, "num_key_value_heads": 2}
    )

    def unmasked(rows, length):
        return dict.fromkeys(("input_ids", "labels"), torch.randint(zoo.VOCAB, (rows, length)))

    case = zoo.CASES.get(name) or zoo.Case(llama, unmasked)
    torch.manual_seed(0)
    loop, alone = training(case, SHAPES[:2]), mixed | {"devices": mixed["devices"][:1]}
    compare(case.build().train(), loop, alone, tolerance=2e-5, microbatch_size=2)


def test_operators_that_the_boards_torch_lacks(mixed):
    def forward(model, x, mask):
        query, grouped = model.norm(model.a(x)), model.b(x)[:, :2]
        attended = nn.functional.scaled_dot_product_attention(query, grouped, grouped, mask, enable_gqa=True)
        return model.c(attended).square()

    def loop(model, optimizer):
        for padding in (0, 1):  # Only the first batch is proved, and the second has a query that sees no key.
            mask = torch.ones(4, 1, 3, 3, dtype=torch.bool).tril() & (torch.arange(3) >= padding)
            model(tiny.numbers(4, 6, 3, 4), mask).mean().backward()
            optimizer.step()

    model = tiny.Custom(forward, norm=nn.RMSNorm(4))
    compare(model, loop, mixed | {"devices": mixed["devices"][:1]}, optimizer=adamw, microbatch_size=2)


def test_a_transposed_gradient_passes_through_gelu(mixed):
    def forward(model, x):
        return model.c(model.b(nn.functional.gelu(model.a(x)).transpose(1, 2))).square()

    def loop(model, optimizer):
        model(x).mean().backward()
        optimizer.step()

    model, x = tiny.Custom(forward).float(), tiny.numbers(4, 4, 4).float()
    compare(model, loop, mixed | {"devices": mixed["devices"][:1]}, tolerance=1e-5, microbatch_size=2)


def test_saving_and_a_recovery(board, mixed, tmp_path):
    def loop(model, optimizer):
        losses = tiny.train(model, optimizer, range(2))
        if type(model.embed.weight) is not nn.Parameter:
            board.crash()
        losses += tiny.train(model, optimizer, range(2, 4))
        torch.save([model.state_dict(), optimizer.state_dict()["state"]], tmp_path / "saved.pt")
        return losses, torch.load(tmp_path / "saved.pt")

    plan = hand_plan(tiny.language(), tiny.words(0), mixed, [["old"], ["new"], ["old"]])
    _, told = compare(tiny.language(), loop, mixed, optimizer=adamw, plan=plan, on_driver="unused")
    assert any("old" in each for each in told), told
    assert "already runs xavier" in board.run("up")


@pytest.fixture(scope="module")
def arena(board, current, tmp_path_factory):
    """The generated loops' three workers, of which the first is the board."""
    with Worker(current.key) as third:
        cluster = cluster_of([SimpleNamespace(address=board.address, key=current.key), current, third], threads=1)
        yield state.Arena(cluster, tmp_path_factory.mktemp("arena"), [board, current, third])


@pytest.mark.parametrize("layout", ["split and chunked", "recomputed", "summing", "v"])
def test_replicas_offloading_recomputation_and_pieces(arena, layout):
    begin = [("start", 0, "adamw", "all", "sgd"), ("parallelize", layout, "gpipe", "first", None)]
    calls = [("backward", "twice", 0.25), ("accumulate", 3, "before"), ("evaluate", "eval", 5), ("train", "inside", 6)]
    pieces = [[("toggle_pieces", "draws"), *calls]] * (layout == "v")
    replay(arena, [begin, calls, *pieces])


@pytest.mark.parametrize("make", [partial(adamw, fused=True), partial(torch.optim.SGD, lr=0.1)], ids=["fused", "plain"])
def test_optimizers_that_the_boards_torch_has_otherwise(make, mixed):
    plan = hand_plan(tiny.language(), tiny.words(0), mixed, [["old"], ["new"]])
    compare(tiny.language(), tiny.train, mixed, optimizer=make, plan=plan, on_driver="unused")


def test_a_checkpoint_of_the_board_opens_on_a_current_worker(mixed, tmp_path):
    plain, model, resumed = (tiny.language() for _ in range(3))
    expected = tiny.train(plain, adamw(plain.parameters()), range(4))
    for each, name, seeds in ((model, "old", range(2)), (resumed, "new", range(2, 4))):
        plan, optimizer = hand_plan(each, tiny.words(0), mixed, [[name]]), adamw(each.parameters())
        with planner.parallelize(each, optimizer, mixed, plan=plan) as pipe:
            if each is resumed:
                pipe.load(tmp_path)
            torch.testing.assert_close(tiny.train(each, optimizer, seeds), expected[seeds.start : seeds.stop])
            pipe.save(tmp_path)
