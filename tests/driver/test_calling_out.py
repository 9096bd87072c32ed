"""Workers that open no port, the relay between them, and `planner top`."""

import json
import socket

import psutil
import pytest

import planner
from planner.cli.main import main
from planner.driver import publishing
from planner.driver.joining import visit
from planner.protocol.credentials import Credentials
from tests.support import tiny
from tests.support.parity import adamw, assert_same
from tests.support.workers import Worker, revive, until


@pytest.fixture(scope="module")
def calling(key, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    Credentials.generate().save(wrong := tmp_path_factory.mktemp("wrong") / "cluster.key")
    keys = {"a": key, "b": key, "stranger": wrong}
    started = {name: Worker(own, port=port, calls_as=name) for name, own in keys.items()}
    try:
        revive(list(started.values()))
        yield started, {"key": str(key), "listen": f"127.0.0.1:{port}"}
    finally:
        for worker in started.values():
            worker.kill()


def inbound(*names):
    return [{"name": name, "inbound": True} for name in names]


def test_they_train_together_are_watched_and_outlive_a_fault(calling, cluster, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(publishing, "PUBLISH_EVERY_S", 0.2)
    workers, top = calling
    (path := tmp_path / "cluster.json").write_text(
        json.dumps(top | {"devices": inbound("a", "b") + cluster(1)["devices"]})
    )
    model, plain = tiny.language(), tiny.language()
    optimizer, reference = adamw(model.parameters()), adamw(plain.parameters())
    options = {"stages": 3, "pin": {0: "a", "blocks.1": "b", -1: "w0"}, "microbatch_size": 2}

    def shown():
        tiny.train(model, optimizer, [0]), tiny.train(plain, reference, [0])
        with pytest.raises(SystemExit):
            main(["top", str(path)])
        return "a - b, relayed" in (text := capsys.readouterr().out) and "measured" in text and text

    with planner.parallelize(model, optimizer, path, **options) as pipe:
        text = until(shown, 60)
        assert all(words in text for words in ("Bottleneck: ", "predicted", "0: embed", "bit/s"))
        monkeypatch.setenv("PLANNER_CACHE_DIR", str(tmp_path))  # As on another machine.
        until(shown)
        assert {(each.source, each.target) for each in pipe.plan.profile.links if each.relayed} == {
            ("a", "b"),
            ("b", "a"),
        }
        assert not [each for each in workers["a"].child.net_connections() if each.status == psutil.CONN_LISTEN]
        workers["b"].kill()
        with pytest.warns(planner.PlannerWarning, match="worker b that had called in.*No work was lost"):
            tiny.train(model, optimizer), tiny.train(plain, reference)
    assert_same(model.state_dict(), plain.state_dict())


def test_one_with_a_wrong_key_is_refused(calling):
    workers, top = calling
    answers = visit(planner.Cluster.load(top | {"devices": inbound("a", "stranger")}), 3)
    assert answers["a"] is None
    assert "stranger has not called" in str(answers["stranger"])
    until(lambda: "holds another key" in workers["stranger"].log)


@pytest.mark.parametrize(
    ("fields", "words"), [({}, 'Add "listen"'), ({"address": "a:1"}, "either listens or calls out")]
)
def test_a_device_that_could_not_call_is_refused(fields, words):
    with pytest.raises(planner.ConfigError, match=words):
        planner.Cluster.load({"devices": [{"name": "a", "inbound": True, **fields}]})
