"""`parallelize` without an optimizer: what it plans for, and what it adopts."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch

import planner
from planner import ConfigError, PlannerWarning
from planner.program.batch import Batch
from tests.support import optimizers, tiny, zoo
from tests.support.parity import adamw, assert_same, grads, sgd
from tests.support.plans import plan_memory
from tests.support.tiny import train, words

pytestmark = pytest.mark.usefixtures("workers")


def matches(loop, cluster, build=tiny.language, **options):
    """Compare `loop(model)` with plain PyTorch. Returns the pipeline and what it told."""
    model, plain = build(), build()
    with warnings.catch_warnings(record=True) as caught, planner.parallelize(model, cluster=cluster, **options) as pipe:
        warnings.simplefilter("always", PlannerWarning)
        seen = loop(model)
    expected = loop(plain)
    assert_same((seen, model.state_dict(), grads(model)), (expected, plain.state_dict(), grads(plain)))
    return pipe, [str(warning.message) for warning in caught if warning.category is PlannerWarning]


def fused(model):
    optimizer = adamw(model.parameters(), fused=True)
    return train(model, optimizer), optimizer.state_dict()["state"]


def replaced(model):
    first = adamw(model.parameters())
    train(model, first)
    train(model, sgd(model.parameters()))
    train(model, adamw(model.parameters()))
    return train(model, first), first.state_dict()["state"]


def by_hand(model):
    for seed in range(3):
        model.zero_grad()
        model(**words(seed))["loss"].backward()
        with torch.no_grad():
            for parameter in model.blocks.parameters():
                parameter -= 0.1 * parameter.grad


def accelerated(model):
    from accelerate import Accelerator

    return train(model, Accelerator(cpu=True).prepare(adamw(model.parameters())))


def schedule_free_wrapper(model):
    from schedulefree import ScheduleFreeWrapper

    optimizer = ScheduleFreeWrapper(sgd(model.parameters()))
    optimizer.train()
    losses = train(model, optimizer)
    optimizer.eval()
    return losses


@pytest.mark.parametrize("loop", [fused, replaced, by_hand, accelerated, schedule_free_wrapper])
def test_whatever_steps_is_adopted(loop, cluster, chain_plan):
    _, told = matches(loop, cluster(), plan=chain_plan)
    assert not told


def test_a_wrapper_may_be_passed(cluster):
    from accelerate import Accelerator

    model, plain = tiny.language(), tiny.language()
    optimizer = Accelerator(cpu=True).prepare(sgd(model.parameters()))
    with planner.parallelize(model, optimizer, cluster(2, kind="test")) as pipe:
        assert_same(train(model, optimizer), train(plain, sgd(plain.parameters())))
    assert pipe.plan.profile.optimizer_state_ratio == 1


@pytest.mark.parametrize("training", [False, True])
def test_a_program_that_never_trains_runs_forwards_alone(training, cluster):
    model, batch = tiny.language().train(training), words(0, rows=4, length=4000)
    expected = copy.deepcopy(model)(**batch)
    with planner.parallelize(model, cluster=cluster(kind="test"), stages=2) as pipe:
        with pytest.raises(ConfigError, match="first call"):
            pipe.plan  # noqa: B018
        for _ in range(2):
            assert_same(model(**batch), expected)
        assert pipe.plan.profile.mode == ("loss" if training else "inference")
        assert {event.kind for event in pipe.timeline().events} == {"forward", "transfer"}


def test_the_first_backward_plans_again(cluster):
    def loop(model):
        first, second = (model.eval()(words(seed)["ids"])["logits"] for seed in range(2))
        (first.square().mean() + second.std()).backward()
        return train(model, adamw(model.parameters()))

    pipe, _ = matches(loop, cluster(kind="test"), stages=2)
    assert pipe.plan.profile.mode == "outputs"


def test_a_call_made_for_inference_is_split_anew_for_its_backward(cluster):
    model, plain, ids = tiny.language(), tiny.language(), words(0)["ids"]
    plain(ids)["logits"].std().backward()
    plan = tiny.language_plan(cluster(), microbatch_size=6)
    with planner.parallelize(model, cluster=cluster(kind="test"), plan=plan) as pipe:
        logits = model(ids)["logits"]
        ids.zero_()
        pipe.replan(microbatch_size=4)
        with mock.patch.object(Batch, "resplit", autospec=True, side_effect=Batch.resplit) as resplit:
            logits.std().backward()
    assert resplit.call_args.args[2] == [4, 2]
    assert_same(grads(model), grads(plain))


def test_an_evaluation_may_come_first(cluster):
    def loop(model):
        with torch.no_grad():
            model.eval()(**words(0))
        return train(model.train(), adamw(model.parameters()))

    pipe, _ = matches(loop, cluster(2, kind="test"), stages=2)
    assert (pipe.plan.profile.mode, pipe.plan.profile.optimizer_state_ratio >= 2) == ("loss", True)


def test_what_fits_is_what_is_planned_for(cluster):
    def build():
        return tiny.language(width=512)

    model = build()
    profile = planner.profile(model, (), words(0), cluster(1), optimizer=torch.optim.SGD(model.parameters()))
    needed = plan_memory(planner.solve(profile, cluster(1)))["w0"]
    pipe, _ = matches(lambda model: model(**words(0)), cluster(1, memory=int(0.8 * needed)), build)
    assert pipe.plan.profile.mode == "inference"
    _, told = matches(fused, cluster(1, memory=int(1.2 * needed)), build, offload=False)
    assert ["no room for its state" in message for message in told] == [True]


@pytest.mark.parametrize("given", [True, False])
def test_a_checkpoint_resumes_several_optimizers(given, cluster, chain_plan, tmp_path):
    def run(begin, end):
        model = tiny.language()
        both = [torch.optim.NAdam(model.blocks.parameters()), optimizers.GlobalNorm(model.embed.parameters())]
        with planner.parallelize(model, both if given else None, cluster(), plan=chain_plan) as pipe:
            if begin:
                pipe.load(tmp_path)
            for seed in range(begin, end):
                model.zero_grad()
                both[0].param_groups[0]["lr"] = 0.01 * (seed + 1)
                model(**words(seed))["loss"].backward()
                for optimizer in both:
                    optimizer.step()
            pipe.save(tmp_path)
        return model.state_dict(), [optimizer.state_dict() for optimizer in both]

    expected = run(0, 4)
    run(0, 2)
    assert_same(run(2, 4), expected, 0)

    model = tiny.language()
    with planner.parallelize(model, cluster=cluster(), plan=chain_plan) as pipe:
        pipe.load(tmp_path)
        with pytest.warns(PlannerWarning, match="make it before `pipe.load`"):
            train(model, torch.optim.NAdam(model.blocks.parameters()))


def test_an_optimizer_that_a_load_could_not_find_is_refused(cluster, chain_plan, tmp_path):
    model = tiny.language()
    hidden = [[[[adamw(model.parameters())]]]]
    with planner.parallelize(model, cluster=cluster(), plan=chain_plan) as pipe:
        train(model, optimizer := adamw(model.parameters()))
        pipe.save(tmp_path)
        del optimizer
        pipe.load(tmp_path)
        with pytest.raises(ConfigError, match="Pass it to `parallelize`"):
            train(model, hidden[0][0][0][0])


def test_a_checkpoint_tells_optimizers_of_one_class_and_the_same_parameters_apart(cluster, chain_plan, tmp_path):
    model, other = tiny.language(), tiny.language()
    both, fresh = ([sgd(each.parameters(), momentum=rate) for rate in (0.5, 0.9)] for each in (model, other))
    with planner.parallelize(model, cluster=cluster(), plan=chain_plan) as pipe:
        for optimizer in both:
            train(model, optimizer)
        pipe.save(tmp_path)
        expected = copy.deepcopy([optimizer.state_dict() for optimizer in both])
        train(model, both[0])
        pipe.load(tmp_path)
        assert_same([optimizer.state_dict() for optimizer in both], expected, 0)
    with planner.parallelize(other, fresh) as pipe, pytest.raises(ConfigError, match="Several SGD"):
        pipe.load(tmp_path)


def test_state_that_cannot_be_stored_stops_a_save_and_no_training(cluster, chain_plan, tmp_path):
    model = tiny.language()
    optimizer = sgd([{"params": model.parameters(), "owner": object()}])
    with planner.parallelize(model, optimizer, cluster(), plan=chain_plan) as pipe:
        with pytest.warns(PlannerWarning, match="settings that cannot be sent"):
            train(model, optimizer)
        with pytest.raises(ConfigError, match="state of SGD cannot be stored"):
            pipe.save(tmp_path)


def test_the_trainer_with_its_defaults(cluster, tmp_path):
    import transformers

    rows = zoo.text(24, 6)
    data = [{name: values[index] for name, values in rows.items()} for index in range(24)]

    def fit(wrap):
        torch.manual_seed(0)
        model = zoo.CASES["gpt2"].build()
        with wrap(model):
            transformers.Trainer(model, transformers.TrainingArguments(tmp_path), train_dataset=data).train()
        return model.state_dict()

    piped = fit(lambda model: planner.parallelize(model, cluster=cluster(kind="test"), stages=3))
    assert_same(piped, fit(contextlib.nullcontext), 1e-5)
