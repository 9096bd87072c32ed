"""Branches that only the workers can decide, and branches of chance."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from planner.capture.capture import capture
from planner.frontend import capturing
from tests.support.parity import grads
from tests.support.tiny import Custom, captures, numbers

pytestmark = pytest.mark.usefixtures("workers")


def fit(scales):
    def loop(model, optimizer):
        seen = []
        for seed, scale in enumerate(scales):
            optimizer.zero_grad()
            loss = model(numbers(4, 4, seed=seed) * scale).square().mean()
            loss.backward()
            seen.append((loss.item(), grads(model)))
            optimizer.step()
        return seen

    return loop


def skips_b_for_large_batches(model, x):
    model.calls += 1
    hidden = model.a(x)
    if hidden.abs().mean() < 5:
        hidden = model.b(hidden.tanh())
    return model.c(hidden.tanh()) * model.calls


def without_weights(call, *, microbatch_size, skip):
    call = replace(call, guesses=replace(call.guesses, weights_at_hand=False))
    return capture(call, microbatch_size=microbatch_size, skip="it is too large")


@pytest.mark.parametrize("weights_at_hand", [True, False])
def test_a_miss_is_undone_and_each_way_is_captured_once(weights_at_hand, cluster, monkeypatch):
    if not weights_at_hand:
        monkeypatch.setattr(capturing, "capture_off_the_gpu", without_weights)
    model = Custom(skips_b_for_large_batches)
    model.register_buffer("calls", torch.zeros((), dtype=torch.float64))
    count, notes = captures(model, fit([1, 100, 1, 100, 100, 1]), cluster)
    assert (count, len(notes)) == (2, int(not weights_at_hand))


def test_the_condition_is_that_of_the_whole_batch(cluster):
    def forward(model, x):
        hidden = model.a(x)
        return model.c(model.b(hidden.clamp(-1, 1) if (hidden.abs() > 20).any() else hidden))

    def loop(model, optimizer):
        for factors in ([1, 1, 1, 1], [3, 3, 3, 1000], [1000, 3, 3, 3], [2, 2, 2, 2]):
            model(numbers(4, 4) * torch.tensor(factors)[:, None]).sum().backward()

    assert captures(Custom(forward), loop, cluster) == (2, [])


def test_a_way_that_fails_on_this_batch_is_a_miss_too(cluster):
    def forward(model, x):
        hidden = model.a(x)
        if hidden.abs().max() < 20:
            hidden = hidden * model.b.weight[hidden.abs().sum(1).long() // 40]
        return model.c(model.b(hidden.tanh()))

    assert captures(Custom(forward), fit([1, 1000, 1]), cluster) == (2, [])


def test_a_check_raises_the_users_own_error_and_leaves_no_trace(cluster):
    def forward(model, x):
        for layer in (model.a, model.b, model.c):
            x = layer(x)
            assert not x.isnan().any(), "no number"
            if not x.isfinite().all():
                raise OverflowError("too large")
        return x

    def loop(model, optimizer):
        seen = fit([1])(model, optimizer)
        with pytest.raises(AssertionError, match="no number"):
            model(numbers(4, 4) * torch.nan)
        with pytest.raises(OverflowError, match="too large"):
            model(torch.tensor([torch.inf, 0, 0, 0]).double().expand(4, 4))
        return seen, fit([2])(model, optimizer)

    assert captures(Custom(forward), loop, cluster) == (3, [])


def test_a_loop_that_runs_until_its_values_are_small(cluster):
    def forward(model, x):
        hidden = model.a(x)
        while hidden.abs().max() > 3:
            hidden = hidden / 4
        return model.c(model.b(hidden))

    assert captures(Custom(forward), fit([1, 50, 1, 50]), cluster)[1] == []


def test_layerdrop_drops_what_plain_pytorch_drops(cluster):
    def forward(model, x):
        x = model.a(x)
        for layer in (model.b, model.c):
            if torch.rand([]) >= 0.4:
                x = x + layer(x).tanh()
        return x

    assert captures(Custom(forward), fit([1] * 12), cluster) == (4, [])


def test_a_draw_that_is_also_computed_with_decides_on_the_workers(cluster):
    def forward(model, x):
        chance = torch.rand([], dtype=torch.float64)
        return model.chain(x) * 0 + (chance if chance < 0.5 else -chance)

    def loop(model, optimizer):
        with torch.no_grad():
            values = torch.stack([model(numbers(4, 4)) for _ in range(12)])
        assert ((values >= 0) == (values.abs() < 0.5)).all() and values.min() < 0 < values.max()

    assert captures(Custom(forward), loop, cluster)[0] == 3  # Both ways, and one to plan with.


def test_a_miss_repeats_the_same_dropout(cluster):
    def forward(model, x):
        kept = model.dropout(model.a(x) * 0 + 1)
        return model.c(model.b(kept)) * 0 + (kept if kept.mean() > 1 else -kept)

    def loop(model, optimizer):
        with torch.no_grad():
            means = torch.stack([model(numbers(4, 4)).mean() for _ in range(12)])
        assert ((means > 0) == (means.abs() > 1)).all() and means.min() < 0 < means.max()

    assert captures(Custom(forward, dropout=nn.Dropout(0.5)), loop, cluster)[0] == 3  # Both ways, and one to plan with.


def test_a_distribution_checks_its_arguments_as_in_plain_pytorch(cluster, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # Any `torch.compile` turns it off.

    def loop(model, optimizer):
        for seed, scale in enumerate([1.0, -1.0, 2.0]):
            try:
                model(numbers(4, 4, seed=seed), torch.tensor(scale)).backward()
                optimizer.step()
            except ValueError as error:
                assert "Expected parameter scale" in str(error) and scale < 0
            else:
                assert scale > 0

    def forward(m, x, scale):
        return -torch.distributions.Normal(m.chain(x), m.a(x).exp() * scale).log_prob(x).mean()

    assert captures(Custom(forward), loop, cluster)[1] == []
