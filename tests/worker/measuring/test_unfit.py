"""A layer that a worker cannot run goes elsewhere, and the user is told why."""

import json
import os
import shlex

import pytest
import torch
from torch import nn

import planner
from planner import InfeasibleError, PlannerWarning, WorkerError
from planner.protocol import libraries
from planner.worker.measuring.trial import in_words
from tests.support import failing_kernels
from tests.support.parity import compare, hand_plan, sgd
from tests.support.tiny import Custom, numbers
from tests.support.workers import Worker, cluster_of

X = numbers(4, 4)


def loop(model, optimizer):
    model(X).square().sum().backward()
    optimizer.step()


def build(folder):
    torch.manual_seed(0)
    return Custom(lambda m, x: failing_kernels.picky(m.c(m.b(m.a(x))), str(folder)))


def apart(workers):
    machines = cluster_of(workers)
    return machines | {"devices": [device | {"kind": device["name"]} for device in machines["devices"]]}


@pytest.fixture(scope="module")
def strict(key):
    worker = Worker(key)
    worker.options = ("--threads", "1")
    with worker:
        yield worker


@pytest.mark.parametrize("when", ["forward", "backward", "again"])
def test_any_error_of_a_kernel_sends_that_layer_alone_elsewhere(workers, tmp_path, when):
    (tmp_path / str(workers[1].child.pid)).write_text(when)
    pipe, told = compare(build(tmp_path), loop, apart(workers[:2]), stages=2, microbatch_size=2)
    assert pipe.plan.devices == ("w1", "w0")
    assert told == [f"w1 cannot run layer c, so the plan avoids that: CompilerError: {failing_kernels.WORDS}"]


def test_where_no_device_can_the_error_has_the_kernels_words(workers, tmp_path):
    (tmp_path / str(workers[0].child.pid)).write_text("backward")
    model, words = build(tmp_path), f"layer c .* On w0: CompilerError: {failing_kernels.WORDS}"
    with pytest.warns(PlannerWarning, match="cannot run layer c"):
        planner.profile(model, X, None, apart(workers[:1]), optimizer=sgd(model.parameters())).save(tmp_path / "p.json")
    with pytest.raises(InfeasibleError, match=words):
        planner.solve(tmp_path / "p.json", apart(workers[:1]))


def test_a_compilers_error_is_told_by_its_cause():
    assert in_words(TypeError("at 3:8:\ndef f(x):\n  tl.dot(x)\n  ^\nno bf16")) == "TypeError: at 3:8: no bf16"


def test_a_worker_that_lacks_a_package_is_not_taken_for_its_twin_that_has_it(workers, strict, tmp_path):
    for machines in (cluster_of(workers[:1]), cluster_of([workers[0], strict])):  # The first fills the cache.
        pipe, told = compare(build(tmp_path), loop, machines, use_all_devices=True, max_replicas=1, microbatch_size=2)
    assert "w1" in pipe.plan.devices and pipe.plan.stages[-1].devices == ("w0",)  # In a chain, or in a V.
    assert len(told) == 1 and told[0].endswith("start it with `--allow-import tests`.")


def test_the_remedy_on_a_host_of_up_is_the_command_to_type(strict, tmp_path, monkeypatch):
    prodigyopt = pytest.importorskip("prodigyopt")
    monkeypatch.chdir(tmp_path)
    for name in ("cluster.json", "my lab.json"):
        (tmp_path / name).write_text(json.dumps(cluster_of([strict], ssh="desk.lan")))
    model = nn.Linear(4, 4).double()
    with (
        planner.parallelize(model, prodigyopt.Prodigy(model.parameters()), "cluster.json", step_on="workers"),
        pytest.warns(PlannerWarning, match="cannot run layer"),
        pytest.raises(InfeasibleError, match=r"On w0: its optimizer's step .* Run `planner up --with prodigyopt`\."),
    ):
        model(X)

    model = build(tmp_path)
    plan = hand_plan(model, (X,), cluster_of([strict]), [["w0"]])
    with planner.parallelize(model, cluster="my lab.json", plan=plan), pytest.raises(WorkerError) as caught:
        model(X)
    command = f"planner up --cluster {shlex.quote(os.path.abspath('my lab.json'))} --with 'tests @ URL'"
    assert command in str(caught.value) and "--allow-import" not in str(caught.value)


def test_a_worker_with_another_version_of_a_library_is_reported_and_must_prove_its_layers(cluster, monkeypatch):
    from planner.cli.doctor import _check_device
    from planner.driver.session import Session
    from planner.profiling.proof import is_foreign

    version = pytest.importorskip("transformers").__version__
    with Session.open(cluster(1, ssh="desk.lan")) as session:
        info, machines = session.workers["w0"], session.cluster
    assert info.libraries == {"tests": "", "transformers": version} and not libraries.unlike_versions(info)
    older = info.model_copy(update={"libraries": {"transformers": "4.0"}})
    assert libraries.uses_unlike_version(older) and is_foreign(older, torch.device("cpu"))
    assert _check_device(machines.devices[0], older, machines)[1].text == (
        f"It has transformers 4.0, and this machine {version}. Run `planner up --with transformers`."
    )
