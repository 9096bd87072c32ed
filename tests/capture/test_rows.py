"""A batch is split only where each operator is known to keep its rows apart. Otherwise it runs whole."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from planner.capture import tree
from tests.capture.test_capture import captured, observe, run_cut
from tests.support import zoo
from tests.support.parity import assert_same
from tests.support.tiny import Custom, numbers

X, OTHER = numbers(6, 3, 4), numbers(6, 4, seed=1)
# At first each row refers to itself, so that no comparison could tell.
OWN, PARTNER = torch.arange(6), torch.tensor([5, 3, 0, 0, 1, 2])
FIRST, LATER = (torch.eye(3, dtype=torch.bool)[[0] * 6], (torch.arange(18) % 7 < 2).view(6, 3))
COLUMN = torch.tensor([0, 2, 1, 1, 0, 2])


@torch.library.custom_op("planner_tests::pick", mutates_args=())
def pick(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return x[index]


pick.register_fake(lambda x, index: x.new_empty(index.shape[0], *x.shape[1:]))


def around(step, **members):
    return Custom(lambda m, x, *rest: m.c(m.b(step(m, m.a(x), *rest)).tanh()), **members)


def assigned(target, index, values):
    target = target.clone()
    target[index] = values
    return target


def rows(h):
    return torch.arange(h.shape[0])


def spread(index, h):
    return index[:, None, None].expand_as(h)


def graph(m, h, source, target):
    return torch.zeros_like(h).index_add(0, target, h[source])


def routed(m, h, shuffle=None):
    tokens = h.flatten(0, 1)
    order = tokens.topk(1).indices.flatten().argsort()
    order = order if shuffle is None else order[shuffle.flatten()]
    return torch.zeros_like(tokens).index_copy(0, order, m.b(tokens[order])).view_as(h)


@pytest.mark.parametrize("use", [lambda h, n, i: h / n.clamp(min=1), lambda h, n, i: h * n[i][:, None]])
def test_counts_of_a_top_k_are_no_routing_if_rows_get_their_values(use):
    def step(m, h):
        chosen = h.topk(1).indices[:, 0]
        return use(h, torch.zeros(4, dtype=torch.long).scatter_add(0, chosen, torch.ones_like(chosen)), chosen)

    found = captured(around(step), OTHER, options={"microbatch_size": 2})
    assert not found.chain.division.program.interface.batch_symbols
    assert "between the rows" in found.notes[0]


BY_PARTNER = {
    "index": lambda m, h, p: h[p],
    "index_put": lambda m, h, p: h.index_put((p,), h, accumulate=True),
    "index_select": lambda m, h, p: h.index_select(0, p),
    "index_add": lambda m, h, p: h.index_add(0, p, h),
    "index_fill": lambda m, h, p: h + h.index_fill(0, p, 0),
    "gather": lambda m, h, p: h.gather(0, spread(p, h)),
    "scatter_add": lambda m, h, p: h.scatter_add(0, spread(p, h), h),
    "take": lambda m, h, p: h.take(spread(p, h)),
    "put": lambda m, h, p: h.put(p, h[:, 0, 0], accumulate=True),
    "embedding": lambda m, h, p: F.embedding(p, h[:, 0]),
    "pick": lambda m, h, p: h + pick(h.detach(), p),
}
IMAGES = (FIRST, OTHER), (LATER, OTHER)
EDGES = torch.stack([OWN, OWN]), torch.stack([PARTNER, PARTNER.roll(1)])
MORE_EDGES = [edges.repeat(1, 2)[:, :9] for edges in EDGES]
WHOLE = {
    **{name: (name, step, (OWN,), (PARTNER,)) for name, step in BY_PARTNER.items()},
    "images scattered": ("masked_scatter", lambda m, h, k, i: h.masked_scatter(k[..., None], m.b(i)), *IMAGES),
    "images assigned": ("index_put", lambda m, h, k, i: assigned(h, k, m.b(i)), *IMAGES),
    "images at nonzero": ("index_put", lambda m, h, k, i: assigned(h, torch.where(k), m.b(i)), *IMAGES),
    "two images": (
        "index_put",
        lambda m, h, k, i: assigned(h, k, m.b(i)),
        *[(mask & (mask.flatten().cumsum(0) <= 2).view(6, 3), OTHER[:2]) for mask in (FIRST, LATER)],
    ),
    "another mask's values": ("index_put", lambda m, h, k, j: assigned(h, k, h[j]), (FIRST, FIRST), (LATER, FIRST)),
    "more values than places": (
        "masked_scatter",
        lambda m, h, k: h.masked_scatter(k[..., None], h[k].repeat(1, 2)),
        (FIRST,),
        (LATER,),
    ),
    "an edge list": ("index", lambda m, h, e: graph(m, h, e[0], e[1]), *[(e,) for e in MORE_EDGES]),
    "two lists": ("index", graph, *map(tuple, MORE_EDGES)),
    "as many edges as nodes": ("index", graph, *map(tuple, EDGES)),
    "a shifted arange": ("index", lambda m, h, p: h[(rows(h) + p) % h.shape[0]], (OWN * 0,), (PARTNER,)),
    "an arange written to": ("index", lambda m, h, p: h[rows(h).copy_(p)], (OWN,), (PARTNER,)),
    "a column of nonzero": (
        "index_add",
        lambda m, h, k: h.index_add(0, k.nonzero()[:, 1], h[k][:, None].expand(-1, 3, 4)),
        (FIRST,),
        (LATER,),
    ),
    "routing by an input": ("argsort", routed, (torch.arange(18).view(6, 3),), (torch.arange(18).flip(0).view(6, 3),)),
    "frequencies": (
        "embedding",
        lambda m, h, p: h + F.embedding(p % 4, m.b.weight, scale_grad_by_freq=True)[:, None],
        (OWN,),
        (PARTNER,),
    ),
    "a supplied selection": (
        "roll",
        lambda m, h, k: assigned(h, k, h[k] * k.roll(1, 0)[k][:, None]),
        (FIRST,),
        (LATER,),
    ),
}


def assert_equals_plain(model, found, *args):
    actual = run_cut(model, found, list(args), [cut.position for cut in found.chain.cuts], 2)
    assert_same(actual, observe(model, lambda: tree.flatten(model(*args))[0]))


def is_split(found):
    return bool(found.chain.division.program.interface.batch_symbols)


@pytest.mark.parametrize("options", [{"microbatch_size": 2}, {"skip": "it is too large"}], ids=["sized", "skipped"])
@pytest.mark.parametrize("name", WHOLE)
def test_runs_whole_and_says_why(name, options):
    operator, step, first, later = WHOLE[name]
    model = around(step)
    found = captured(model, X, *first, options=options)
    assert not is_split(found)
    [note] = [note for note in found.notes if "runs whole" in note]
    assert re.search(rf"`{operator}_?` .*\.py:\d+", note)
    assert_equals_plain(model, found, X, *later)


def test_an_edge_list_that_comes_first_is_not_taken_for_the_batch():
    model = Custom(lambda m, edges, x: m.c(graph(m, m.a(x), edges[0], edges[1])))
    found = captured(model, MORE_EDGES[0], X)
    assert not is_split(found) and "runs whole" in found.notes[0]
    assert_equals_plain(model, found, MORE_EDGES[1], X)


def test_row_numbers_do_not_leave_a_micro_batch():
    model = Custom(lambda m, x: (m.chain(x) > 0).nonzero())
    assert not is_split(captured(model, X, options={"skip": "it is too large"}))


def at_nonzero(m, h, k):
    row, column = k.nonzero(as_tuple=True)
    return assigned(h, (row, column), m.b(h[row, column]))


def expert(m, h, k):
    tokens = h.flatten(0, 1)
    index = (tokens.argmax(1) == 1).nonzero().squeeze(1)
    return tokens.index_add(0, index, m.b(tokens[index]))


SPLIT = {
    "each row's own column": (lambda m, h, c: h[rows(h), c], COLUMN),
    "assigning to it": (lambda m, h, c: assigned(h, (rows(h), c), h[:, 0] * 2), COLUMN),
    "a broadcast arange": (lambda m, h, c: h[rows(h)[:, None], torch.stack([c, c * 0], 1)], COLUMN),
    "fixed columns": (lambda m, h, c: assigned(h, (slice(None), [0, 2]), h[:, [1, 0]]), COLUMN),
    "gather": (lambda m, h, c: h.gather(1, spread(c, h)), COLUMN),
    "scatter_add": (lambda m, h, c: h.scatter_add(1, spread(c, h), h), COLUMN),
    "a table": (lambda m, h, c: h + m.b.weight[c][:, None] + m.b.weight.index_select(0, c)[:, None], COLUMN),
    "buckets": (lambda m, h, c: h * torch.bucketize(c, torch.tensor([0, 1]))[:, None, None], COLUMN),
    "partners among the inputs": (lambda m, h, p: h * p[p][:, None, None], PARTNER),
    "a mask token": (lambda m, h, k: assigned(h, k, m.b.bias), LATER),
    "a masked number": (lambda m, h, k: assigned(h, k, 0.0), LATER),
    "a selection put back": (lambda m, h, k: assigned(h, k, m.b(h[k])), LATER),
    "a selection scattered back": (lambda m, h, k: h.masked_scatter(k[..., None], m.b(h[k])), LATER),
    "masked_select": (lambda m, h, k: h.masked_select(k[..., None]).view(-1, 1) * m.b.bias, LATER),
    "nonzero": (at_nonzero, LATER),
    "an expert": (expert, LATER),
    "routing": (lambda m, h, k: routed(m, h), LATER),
}


@pytest.mark.parametrize("name", SPLIT)
def test_is_split(name):
    step, argument = SPLIT[name]
    model = around(step)
    found = captured(model, X, argument)
    assert list(found.chain.division.program.split_dims.values())[:1] == [0] and not found.notes
    assert_equals_plain(model, found, X, argument.flip(0))


def test_rows_may_move_after_the_last_weight():
    model = Custom(lambda m, x, partner: F.mse_loss(m.chain(x)[partner], x))
    found = captured(model, X, OWN)
    assert is_split(found)
    assert_equals_plain(model, found, X, PARTNER)


def test_bags_run_whole_if_offsets_are_given():
    model = around(lambda m, h, words, offsets: h + m.bag(words, offsets)[:, None], bag=nn.EmbeddingBag(6, 4))
    found = captured(model, X, PARTNER, OWN)
    assert not is_split(found)
    assert_equals_plain(model, found, X, PARTNER, torch.tensor([0, 0, 1, 4, 4, 5]))


def labelled(rows, length):
    return zoo.text(rows, length) | {"labels": torch.randint(2, (rows,))}


GPT2 = {"vocab_size": zoo.VOCAB, "n_embd": 16, "n_head": 2, "n_layer": 1, "pad_token_id": 0}
DISTILBERT = {"vocab_size": zoo.VOCAB, "dim": 16, "hidden_dim": 32, "n_heads": 2, "n_layers": 1}
MODELS = zoo.CASES | {
    f"{name} classifier": zoo.Case(zoo.hf(f"{name}ForSequenceClassification", f"{name}Config", **sizes), labelled)
    for name, sizes in {"GPT2": GPT2, "Llama": zoo.WORDS | {"pad_token_id": 0}, "DistilBert": DISTILBERT}.items()
}


@pytest.mark.parametrize("name", MODELS)
def test_common_models_are_split(name):
    torch.manual_seed(0)
    model, batch = MODELS[name].build().train(), MODELS[name].batch(6, 5)
    batch.pop("target", None)
    found = captured(model, **batch)
    division = found.chain.division
    assert division.program.interface.rows(found.symbols) == 6
    assert not found.notes and not division.doubtful
