"""Calls that return before they have run, and stages that share a device."""

import copy
import io
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

import planner
from planner.driver.session import Session
from planner.frontend.tensors.future import FutureTensor
from planner.protocol.job_messages import Act, DeviceProgram
from tests.support import tiny
from tests.support.parity import adamw, assert_same, compare, grads

V = [["w0"], ["w1"], ["w1"], ["w0"]]
LAYOUTS = {
    "chain": (tiny.CHAIN, {}),
    "deferring": (tiny.CHAIN, {"defer": 2}),
    "replicas": ([["w0", "w1"], ["w2"]], {}),
    "there and back": ([["w0"], ["w1"], ["w0"]], {"defer": 1, "recompute": True}),
    "v": (V, {}),
    "interleaved": ([["w0"], ["w1"], ["w0"], ["w1"]], {"defer": 1}),
}


def accumulate(model, optimizer, *, rows=2, read=None, steps=3):
    seen, total = [], 0
    for step in range(steps):
        for index in range(5):
            loss = model(**tiny.words(5 * step + index, rows=rows, length=4 + index % 3))["loss"] / 5
            seen += [loss.item()] if read == "before" else []
            loss.backward()
            seen += [loss.item()] if read == "after" else []
            total += loss.detach()
        seen.append(grads(model) if step == 1 else {})
        optimizer.step()
        optimizer.zero_grad()
    return seen, total


@pytest.mark.parametrize("layout", LAYOUTS)
def test_calls_of_any_length_add_up(layout, cluster):
    groups, fields = LAYOUTS[layout]

    def loop(*pair):
        ways = [(2, None), (2, "before"), (2, "after"), (6, None), (6, "before")]
        found = [accumulate(*pair, rows=rows, read=read, steps=2) for rows, read in ways]
        tiny.outputs_loop(*pair)
        return found

    compare(tiny.language(), loop, cluster(), optimizer=adamw, plan=tiny.language_plan(cluster(), groups, **fields))


def waits():
    """Counts the driver's waits for answers."""
    return mock.patch.object(Session, "wait", autospec=True, side_effect=Session.wait)


@pytest.mark.parametrize(("overlap", "expected"), [(True, 1), (False, 6)])
def test_a_step_waits_once(overlap, expected, cluster, chain_plan):
    model = tiny.language()
    optimizer = adamw(model.parameters())
    with planner.parallelize(model, optimizer, cluster(), plan=chain_plan, overlap=overlap):
        accumulate(model, optimizer, steps=1)
        with mock.patch("planner.driver.journal.Journal.due", return_value=False), waits() as wait:
            accumulate(model, optimizer, steps=1)
    assert sum(bool(call.args[1]) for call in wait.call_args_list) - 5 * overlap == expected


def test_a_lone_device_gets_a_forward_with_its_backward_and_the_trainable_weights_once(cluster, monkeypatch):
    def loop(model, optimizer):
        found = [accumulate(model, optimizer, read=read, steps=1) for read in ("before", None, "after")]
        with mock.patch.object(Session, "post", autospec=True, side_effect=Session.post) as post:
            found.append(accumulate(model, optimizer, read="after", steps=1))
        sent[:] = [[command for _, command in call.args[2].commands] for call in post.call_args_list]
        for frozen in (True, False):  # Within a step.
            model(**tiny.words(0, rows=2))["loss"].backward()
            list(model.parameters())[-1].requires_grad_(not frozen)
        return found, accumulate(model, optimizer, read="after", steps=1)

    sent = []
    monkeypatch.setattr("planner.driver.call_queue._PROMPT_S", 60)
    monkeypatch.setattr("planner.driver.journal.Journal.due", lambda *_, **__: False)
    compare(tiny.language(), loop, cluster(), optimizer=adamw, plan=tiny.language_plan(cluster(), [["w0"]]))
    assert [sum(isinstance(each, Act) for each in commands) for commands in sent] == [1, 1, 2, 2, 2, 2]
    begun = [each for commands in sent for each in commands if isinstance(each, DeviceProgram)]
    assert [bool(each.call.trainable) for each in begun] == [True, False, False, False, False]


def test_a_later_loss_does_what_a_tensor_does(same):
    def loop(model, _):
        def fresh():
            return model(**tiny.words(0, rows=2))["loss"]

        def saved(loss):
            torch.save(loss, file := io.BytesIO())
            return torch.load(io.BytesIO(file.getvalue()))

        def in_place(loss):
            before, alias = loss * 2, loss.detach()
            loss /= 4
            loss += torch.ones(())
            loss.backward()
            return before, alias

        def changed_operand(loss):
            scaled = loss * (factor := torch.tensor(3.0))
            factor.zero_()
            return scaled

        def in_inference_mode(loss):
            with torch.inference_mode():
                return (loss.detach() + 1).item()

        def as_data(loss):
            average = torch.ones((), dtype=loss.dtype)
            average.data = 0.9 * average.data + 0.1 * loss.detach()
            return average * 2

        def with_other_data(loss):
            loss.data = (loss.data * 2).clamp(max=1.0)
            return loss.item(), loss + fresh()

        def with_aliases(loss):
            total, pair = loss.detach().clone(), torch.stack([loss.detach()] * 2)
            first, alias, array = pair[0], total.detach(), (other := total + 1).numpy()
            for each in (total, pair, other):
                each += fresh().detach()
            first.zero_()
            return alias.item(), pair, array.item()

        uses = [
            as_data,
            with_other_data,
            with_aliases,
            lambda loss: torch.tensor(loss),
            lambda loss: torch.tensor([loss.detach()] * 2),
            lambda loss: torch.zeros(()).double().add_(loss),
            lambda loss: torch.stack([loss, fresh()]).mean(),
            lambda loss: (loss.tolist(), loss.detach().numpy().item(), np.asarray(loss.data).item()),
            lambda loss: float(f"{loss:.6f}") + float(repr(loss.detach()).split("(")[1].split(",")[0]),
            lambda loss: copy.deepcopy(loss.detach()),
            lambda loss: loss.square().backward(),
            lambda loss: (loss / loss.detach()).backward(),
            lambda loss: (loss * (loss + 1)).backward(),
            lambda loss: model.head.weight.grad.mul_(loss.detach()).clone(),
            lambda loss: model(tiny.words(0)["ids"] + (loss * 0).long())["logits"],
            saved,
            in_place,
            changed_operand,
            in_inference_mode,
        ]
        return [use(fresh()) for use in uses]

    same(loop)


def test_arithmetic_and_backward_do_not_wait(cluster, chain_plan):
    model = tiny.language()
    with planner.parallelize(model, adamw(model.parameters()), cluster(), plan=chain_plan):
        model(**tiny.words(0, rows=2))["loss"].backward()
        with waits() as wait:
            first = model(**tiny.words(1, rows=2))["loss"]
            (2 - first.float() / 3).mean().backward()
            total = first.detach() + model(**tiny.words(2, rows=2))["loss"].detach()
        assert type(total) is FutureTensor and not wait.called
        assert type(total + 1) is FutureTensor and total.isfinite() and type(total + 1) is torch.Tensor


def test_inputs_may_be_refilled_once_the_call_returns(same):
    def loop(model, _, refills=True):
        for rows in (2, 6):
            batch = tiny.words(0, rows=rows)
            for seed in range(3):
                loss = model(**batch)["loss"]
                for name, value in tiny.words(seed + 1, rows=rows).items():
                    batch[name] = batch[name].copy_(value) if refills else value
                loss.backward()

    same(loop, plain_loop=lambda *pair: loop(*pair, refills=False))


def test_a_loss_that_is_kept_does_not_keep_its_batch(cluster, chain_plan):
    model, losses, storages = tiny.language(), [], []
    optimizer = adamw(model.parameters())
    with planner.parallelize(model, optimizer, cluster(), plan=chain_plan):
        for seed in range(4):
            batch = tiny.words(seed, rows=2)
            storages.append(weakref.ref(batch["ids"].untyped_storage()))
            losses.append(model(**batch)["loss"])
            losses[-1].backward()
            optimizer.step()
        assert [storage() for storage in storages[1:-1]] == [None, None]


@pytest.mark.parametrize("trouble", ["kill", "interrupt"])
def test_trouble_between_the_calls_loses_nothing(trouble, cluster, chain_plan, workers):
    def loop(model, optimizer, disturb=True):
        accumulate(model, optimizer, steps=2)
        losses = []
        for seed in range(4):
            losses.append(model(**tiny.words(seed, rows=2))["loss"])
            if disturb and seed == 2 and trouble == "kill":
                workers[1].kill()
            losses[-1].backward()
        if disturb and trouble == "interrupt":
            with mock.patch.object(Session, "wait", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
                optimizer.step()
        optimizer.step()
        return losses

    machines = cluster() | {"default_link": {"bandwidth": "1Gbit/s", "latency": "0.1ms"}}
    options = {"plan": chain_plan, "plain_loop": lambda *pair: loop(*pair, disturb=False), "timeout": 3}
    _, told = compare(tiny.language(), loop, machines, **options)
    assert ["No work was lost" in message for message in told] == [True] * (trouble == "kill")


def test_a_tied_embedding_is_one_copy_in_a_v_and_rounds_alike_each_time(cluster):
    plan, found = tiny.language_plan(cluster(), V, defer=1), []
    for _ in range(2):
        model = tiny.language()
        optimizer = adamw(model.parameters())
        with planner.parallelize(model, optimizer, cluster(), plan=plan) as pipe:
            found.append(accumulate(model, optimizer))
            events = pipe.timeline().events
    assert_same(*found, tolerance=0)
    assert {(e.device, e.stage) for e in events if e.kind == "forward"} == {(name, i) for i, [name] in enumerate(V)}
    assert {e.microbatch for e in events if e.kind == "backward"} == set(range(5))
    assert not any(event.kind == "sync" for event in events)
