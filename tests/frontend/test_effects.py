"""Forwards that change their arguments, or keep tensors on a module."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.tiny import Custom, captures, numbers

pytestmark = pytest.mark.usefixtures("workers")


def test_keys_that_the_forward_adds_are_in_the_callers_own_dict(cluster):
    def forward(model, features, notes):
        features["hidden"] = model.a(features.pop("x"))
        features["y"] = model.c(model.b(features["hidden"]))
        notes.append(features["y"].sum())
        return features

    def loop(model, optimizer):
        seen = []
        for seed in range(3):
            features, notes = {"x": numbers(4, 4, seed=seed), "label": (label := numbers(4))}, ["first"]
            assert model(features, notes) is features and features["label"] is label and notes[0] == "first"
            (features["hidden"].square().mean() + features["y"].mean() + notes[1]).backward()
            optimizer.step()
            seen.append(features)
        return seen

    assert captures(Custom(forward), loop, cluster) == (1, [])


def test_one_changed_container_that_is_passed_twice_runs_in_pieces(cluster):
    def forward(model, one, other):
        one["x"] = model.chain(one["x"])
        return other["x"]

    def loop(model, optimizer):
        model({"x": numbers(4, 4)}, {"x": numbers(4, 4)})
        return model(same := {"x": numbers(4, 4)}, same)

    _, [note] = captures(Custom(forward), loop, cluster)
    assert "pieces" in note and "twice" in note


def recurrent(model, x):
    hidden = model.b(model.a(x) + (0 if model.state is None else model.state[0] * model.state[1])).tanh()
    model.state = (hidden.detach(), hidden.detach().abs())
    return model.c(hidden)


def test_a_hidden_state_on_the_module_is_carried_and_can_be_reset(cluster):
    def loop(model, optimizer):
        states = []
        for seed in range(6):
            if seed == 3:
                model.state = None
            if seed == 5:
                model.state[0].mul_(2)
            model(numbers(4, 4, seed=seed)).sum().backward()
            optimizer.step()
            states.append([each.clone() for each in model.state])
        return states

    assert captures(Custom(recurrent, state=None), loop, cluster)[1] == []


def test_a_stored_loss_trains_and_a_later_reader_sees_its_current_value(cluster):
    def forward(model, x):
        if not model.training:
            return model.chain(x) + model.b.penalty
        model.b.penalty = model.a(x).square().mean()
        return model.chain(x)

    def loop(model, optimizer):
        seen = []
        for seed in range(4):
            (model.train()(numbers(4, 4, seed=seed)).mean() + model.b.penalty).backward()
            optimizer.step()
            with torch.no_grad():
                seen.append(model.eval()(numbers(4, 4)))
        return seen

    assert captures(Custom(forward), loop, cluster)[1] == []


def remembering(model, x, memory):
    hidden = model.b(model.a(x))
    if memory.total is None:
        memory.total, memory.history = hidden * 1, hidden[:, None] * 1
    else:
        memory.total.add_(hidden)
        memory.history = torch.cat([memory.history, hidden[:, None]], 1)
    memory.count += 1
    return model.c(memory.total / memory.count + memory.history.mean(1))


def test_an_object_is_written_to_in_place_and_its_counter_causes_no_capture(cluster):
    @torch.no_grad()
    def loop(model, optimizer):
        memory, seen = SimpleNamespace(total=None, history=None, count=0), []
        for seed in range(12):
            seen.append(model(numbers(4, 4, seed=seed), memory))
            if seed == 0:
                total = memory.total
            if seed == 8:
                seen.append(memory.total.clone())
        assert memory.total is total
        return seen, vars(memory)

    count, notes = captures(Custom(remembering), loop, cluster)
    assert count <= 6 and notes == []
