"""The edges of `parallelize`: what it refuses, what it tells, and what other libraries do with the model."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import planner
from planner import CaptureError, ConfigError, InfeasibleError, WorkerError
from planner.capture.indices import IndexCheck
from tests.support import extras, optimizers, tiny, zoo
from tests.support.parity import adamw, assert_same, compare, hand_plan, sgd
from tests.support.tiny import Custom, numbers, train, words
from tests.support.workers import Worker, cluster_of


@pytest.fixture
def running(cluster, chain_plan, workers):
    model = tiny.language()
    optimizer = sgd(model.parameters())
    with planner.parallelize(model, optimizer, cluster(), plan=chain_plan) as pipe:
        train(model, optimizer, [0])
        yield model, optimizer, pipe


def stale_backward(model, optimizer):
    loss = model(**words(0))["loss"]
    optimizer.step()
    loss.backward()


def test_what_cannot_be_served_raises_and_training_goes_on(running):
    model, optimizer, _ = running
    with pytest.raises(CaptureError, match="weights changed"):
        stale_backward(model, optimizer)
    assert train(model, optimizer)[-1] > 0


def test_an_exception_on_a_worker_names_its_stage_and_loses_nothing(same):
    def loop(model, optimizer, expected=WorkerError):
        train(model, optimizer)
        model(**words(5))["loss"].backward()
        batch = words(0)
        batch["labels"][3, 2] = 99
        with mock.patch.object(IndexCheck, "run"), pytest.raises(expected, match="out of bounds") as caught:
            model(**batch)["loss"].item()
        assert expected is IndexError or all(word in str(caught.value) for word in ("stage 2", "w2", "Traceback"))
        optimizer.step()
        return train(model, optimizer)

    same(loop, plain_loop=lambda *pair: loop(*pair, IndexError), overlap=False)


@dataclasses.dataclass
class Report:
    loss: torch.Tensor
    parts: tuple
    label: str


def test_outputs_keep_their_classes(cluster):
    model = Custom(lambda m, x: Report(m.chain(x).mean(), (m.a(x).max(1), None, x.shape[0]), "text"))
    expected = model(numbers(5, 4))
    with planner.parallelize(model, sgd(model.parameters()), cluster(kind="test"), stages=2, microbatch_size=2):
        report = model(numbers(5, 4))
    assert (type(report), type(report.parts[0]), report.label) == (Report, type(expected.parts[0]), "text")
    assert_same([report.loss, report.parts], [expected.loss, expected.parts])


def test_a_first_call_in_eval_still_plans_for_training(cluster):
    def loop(model, optimizer):
        with torch.no_grad():
            model.eval()(words(0)["ids"])
        return train(model.train(), optimizer)

    pipe, _ = compare(tiny.language(), loop, cluster(kind="test"), optimizer=adamw, use_all_devices=True)
    assert pipe.plan.profile.optimizer_state_ratio >= 2
    assert sum(pipe.plan.profile.timings[0].backward_s) > 0


def test_python_state_that_the_loop_changes_is_followed(cluster):
    def loop(model, optimizer):
        for scale in (1.0, 2.0, 2.0):
            model.scale = scale
            model.table.data.mul_(2)
            model(numbers(4, 4), flip=scale > 1).backward()
            optimizer.step()

    forward = lambda m, x, flip: (m.chain(x * m.table) * (-m.scale if flip else m.scale)).mean()  # noqa: E731
    compare(Custom(forward, scale=1.0, table=numbers(4)), loop, cluster(kind="test"), stages=2, microbatch_size=2)


def test_a_branch_on_the_inputs_follows_the_whole_batch(cluster):
    def loop(model, optimizer):
        for x in (numbers(6, 4), numbers(6, 4).abs(), numbers(6, 4, seed=1), numbers(1, 4), numbers(4, 4)):
            model(x).backward()

    def forward(m, x):
        y = m.chain(x) if (x < 0).any() else m.a(m.c(x))
        return y.sum() if x.shape[0] == 1 else y.square().mean()

    compare(Custom(forward), loop, cluster(kind="test"), stages=3, microbatch_size=1)


def test_settings_reach_the_workers(cluster):
    model, x = Custom(lambda m, x: extras.switches(m.chain(x).detach())), numbers(2, 4)
    with planner.parallelize(model, cluster=cluster(1)), torch.no_grad():
        assert model(x).tolist() == [[0, 0, 0, 0]] * 2
        try:
            torch.set_float32_matmul_precision("high")
            torch.use_deterministic_algorithms(True)
            with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
                assert model(x).tolist() == [[1, 1, 1, 1]] * 2
        finally:
            torch.set_float32_matmul_precision("highest")
            torch.use_deterministic_algorithms(False)
        assert model(x).tolist() == [[0, 0, 0, 0]] * 2


def test_operators_and_optimizers_of_other_packages_need_the_owners_leave(cluster, key):
    model, x = Custom(lambda m, x: m.c(extras.clipped(m.b(m.a(x))))), numbers(4, 4)

    def loop(model, optimizer):
        for _ in range(2):
            model(x).square().sum().backward()
            optimizer.step()

    plan = hand_plan(model, (x,), cluster(), [["w0"]])
    compare(model, loop, cluster(), optimizer=optimizers.Counting, plan=plan, step_on="workers")
    strict = Worker(key)
    strict.options = ("--threads", "1")
    with strict, planner.parallelize(model, sgd(model.parameters()), cluster_of([strict]), plan=plan):  # noqa: SIM117
        with pytest.raises(WorkerError, match="--allow-import tests"):
            model(x)


def test_mistaken_arguments(chain_plan, cluster):
    for arguments, message in [
        ({"optimizer": "cluster.json"}, "`cluster=` by name"),
        ({"stage": 2}, "Did you mean 'stages'"),
        ({"timeout": 0}, "above 0"),
        ({"wait_for_devices": -1}, "seconds, or 0"),
        ({"recover": None}, "True or False"),
        ({"step_on": "gpu"}, "'workers' or 'driver'"),
        ({"plan": chain_plan, "stages": 2}, "a plan was given"),
        ({"plan": chain_plan, "cluster": cluster(2)}, "w2, which the cluster lacks"),
    ]:
        with pytest.raises(ConfigError, match=message):
            planner.parallelize(tiny.language(), **arguments)
    with pytest.raises(ConfigError, match="Solve again for this model"):
        planner.parallelize(tiny.language(width=4), plan=chain_plan)


def test_a_model_on_the_meta_device_streams_its_weights(cluster, tmp_path, monkeypatch):
    plain = tiny.language()
    state = {name: value for name, value in plain.state_dict().items() if name != "embed.weight"}
    for index, names in enumerate([list(state)[:3], list(state)[3:]]):
        save_file({name: state[name] for name in names}, tmp_path / f"part-{index}.safetensors")
    with torch.device("meta"):
        model = tiny.Language().double()
    optimizer = sgd(model.parameters())
    with pytest.raises(ConfigError, match="Pass `weights=`"):
        planner.parallelize(model, optimizer, cluster())
    with pytest.raises(ConfigError, match="does not hold it"):
        planner.parallelize(model, optimizer, cluster(), weights=tmp_path / "part-0.safetensors")

    monkeypatch.setattr("planner.driver.interface._COPIES_ON_DRIVER", 2**40)
    with planner.parallelize(model, optimizer, cluster(kind="test"), weights=tmp_path, stages=3):
        losses = train(model, optimizer) + train(model, optimizer, rows=1)
    reference = sgd(plain.parameters())
    assert_same(losses, train(plain, reference) + train(plain, reference, rows=1))
    assert_same(model.state_dict(), plain.state_dict())
    assert model.head.weight is model.embed.weight


def test_hugging_face_trainer_generate_and_save_pretrained(cluster, tmp_path):
    import transformers

    torch.manual_seed(0)
    model = zoo.CASES["gpt2"].build()
    plain, prompt = copy.deepcopy(model), torch.tensor([[4, 5, 6], [7, 8, 9]])
    rows = zoo.text(12, 6)
    data = [{name: values[index] for name, values in rows.items()} for index in range(12)]

    def fit(model, optimizer):
        arguments = transformers.TrainingArguments(
            str(tmp_path / "out"),
            per_device_train_batch_size=3,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            save_steps=3,
            use_cpu=True,
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train()
        return model.eval().generate(prompt, max_new_tokens=3, use_cache=False, pad_token_id=0)

    optimizer = sgd(model.parameters())
    with planner.parallelize(model, optimizer, cluster(kind="test"), stages=3, microbatch_size=2):
        assert torch.equal(fit(model, optimizer), fit(plain, sgd(plain.parameters())))
        model.save_pretrained(tmp_path / "saved")
    assert_same(type(model).from_pretrained(tmp_path / "saved").state_dict(), plain.state_dict(), 1e-5)


def test_replan_moves_layers_and_retires_a_machine(cluster):
    plain, model = tiny.language(), tiny.language()
    optimizer, reference = adamw(model.parameters()), adamw(plain.parameters())
    with planner.parallelize(model, optimizer, cluster(kind="test"), stages=3) as pipe:
        train(model, optimizer)
        with pytest.raises(InfeasibleError):
            pipe.replan(cluster(2, kind="test", memory=100), stages=2)
        train(model, optimizer)
        assert pipe.replan(cluster(2, kind="test"), stages=2).devices in (("w0", "w1"), ("w1", "w0"))
        train(model, optimizer)
    train(plain, reference, [0, 1, 2] * 3)
    assert_same(model.state_dict(), plain.state_dict())
    assert isinstance(model.embed.weight, nn.Parameter)
