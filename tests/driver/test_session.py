import itertools
import os
import random
import signal
import threading
import time

import pytest
import torch

from planner.errors import ConfigError, WorkerError
from planner.protocol.errors import RemoteError, WireError
from tests.support.toy_job import Toy


def ask(session, device, kind, body=None):
    return session.gather({device: Toy(kind, body)})[device]


@pytest.fixture
def session(open_session, cluster):
    return open_session(cluster())


def test_workers_describe_themselves(session):
    assert list(session.workers) == ["w0", "w1", "w2"]
    first, second, _ = session.workers.values()
    assert (first.threads, first.local, first.torch_version) == (1, False, torch.__version__)
    assert (first.machine_id, first.memory_pool) == (second.machine_id, second.memory_pool)
    assert first.free_memory_bytes > 0 and first.description
    assert not any(session.relayed(*pair) for pair in itertools.permutations(session.workers, 2))


def test_the_context_follows_the_cluster_and_the_flags(open_session, cluster):
    session = open_session(cluster(1, threads=2, device="cpu"))
    seen = ask(session, "w0", "describe", ["transformers.models", "transformers_evil", "os"])
    assert (seen["name"], seen["device"], seen["threads"]) == ("w0", "cpu", 2)
    assert seen["may_import"] == [True, False, False]
    assert seen["cache"][0].startswith(os.path.realpath(os.environ["PLANNER_CACHE_DIR"]))


@pytest.mark.parametrize("size", [0, 5, 2**13, 2**18, 3 * 2**20 + 7])
def test_tensors_travel_to_a_worker_on_to_its_peer_and_back(session, size):
    value = {"big": torch.arange(size, dtype=torch.int32), "small": [torch.full((3,), i) for i in range(50)]}
    session.post("w0", Toy("send", ("w2", ("x", 1), value)))
    torch.testing.assert_close(ask(session, "w2", "receive", ("w0", ("x", 1))), value, rtol=0, atol=0)


def test_requests_run_in_order(session):
    for number in range(200):
        session.post("w1", Toy("keep", number))
    assert ask(session, "w1", "keep", 200) == list(range(201))


def test_mail_is_matched_by_sender_and_tag_and_keeps_its_order(session):
    for sender, tag, value in [("w0", ("a",), 1), ("w0", ("b",), 2), ("w2", ("a",), 3), ("w0", ("a",), 4)]:
        session.post(sender, Toy("send", ("w1", tag, value)))
    assert ask(session, "w1", "receive_in_threads", [("w0", ("b",)), ("w2", ("a",))]) == [2, 3]
    assert [ask(session, "w1", "receive", ("w0", ("a",))) for _ in range(2)] == [1, 4]
    transfers = ask(session, "w1", "transfers")
    assert [tag for sender, tag, _, _ in transfers if sender == "w0"] == [("a",), ("b",), ("a",)]
    assert all(sent_at <= arrived_at for _, _, sent_at, arrived_at in transfers)
    assert ask(session, "w1", "transfers") == []


def test_the_clock_offset_places_a_remote_time_between_request_and_reply(session):
    before = time.perf_counter()
    remote = ask(session, "w0", "describe", [])["now"]
    assert before - 0.05 < remote - session.clock_offset_s("w0") < time.perf_counter() + 0.05


def test_an_error_names_its_root_cause_and_abort_leaves_the_jobs_intact(session):
    ask(session, "w0", "keep", "before")
    session.post("w2", Toy("send", ("w0", ("stale",), "old")))
    waiting = session.request("w0", Toy("receive_in_threads", [("w1", ("never",)), ("w2", ("never",))]))
    session.post("w0", Toy("keep", "dropped"))
    with pytest.raises(RemoteError, match=r"(?s)w1 raised ValueError.*toy_job\.py.*no good") as caught:
        session.wait({0: waiting, 1: session.request("w1", Toy("fail", "no good"))})
    assert (caught.value.device, caught.value.error_type, caught.value.out_of_memory) == ("w1", "ValueError", False)

    session.abort()
    assert ask(session, "w0", "keep", "after") == ["before", "after"]
    session.post("w2", Toy("send", ("w0", ("stale",), "new")))
    assert ask(session, "w0", "receive", ("w2", ("stale",))) == "new"
    with pytest.raises(WorkerError, match="aborted"):
        session.wait({0: waiting})


def test_a_failed_post_surfaces_at_the_next_wait_and_stops_what_follows_it(session):
    session.post("w0", Toy("fail", "posted"))
    with pytest.raises(RemoteError, match="posted"):
        ask(session, "w0", "keep", 1)
    session.abort()
    assert ask(session, "w0", "keep", 2) == [2]


def test_running_out_of_memory_is_told_apart(session):
    with pytest.raises(RemoteError, match="ran out of memory") as caught:
        ask(session, "w0", "allocate", 2**60)
    assert caught.value.out_of_memory


def test_values_that_cannot_be_sent_raise_where_they_are_sent(session):
    with pytest.raises(WireError, match="object"):
        session.gather({"w0": Toy("keep", 1), "w1": Toy("keep", object())})
    assert ask(session, "w0", "keep", 2) == [2]
    with pytest.raises(RemoteError) as caught:
        ask(session, "w0", "unsendable")
    assert caught.value.error_type == "WireError"


def test_a_dtype_that_the_worker_lacks_is_refused_before_it_is_sent(session):
    session.workers["w0"] = session.workers["w0"].model_copy(update={"dtypes": ("float32",)})
    with pytest.raises(WorkerError, match="has no bfloat16"):
        session.request("w0", Toy("echo", torch.ones(1, dtype=torch.bfloat16)))


def test_ctrl_c_in_a_wait_can_be_aborted(session):
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        ask(session, "w0", "receive", ("w1", ("never",)))
    session.abort()
    assert ask(session, "w0", "echo", 1) == 1


def test_a_closed_session_says_so(session):
    session.close()
    session.close()
    with pytest.raises(WorkerError, match="closed"):
        ask(session, "w0", "echo")


@pytest.mark.parametrize("timeout_s", [0, -1, float("inf"), float("nan")])
def test_the_timeout_must_be_a_time(open_session, timeout_s):
    with pytest.raises(ConfigError, match="positive"):
        open_session({"devices": [{"name": "a"}]}, timeout_s=timeout_s)


def test_aborts_amid_traffic_never_let_old_mail_through(session):
    rng = random.Random(0)
    for turn in range(40):
        sender, receiver, third = rng.sample(list(session.workers), 3)
        for _ in range(rng.randrange(4)):
            session.post(sender, Toy("send", (receiver, ("x",), torch.zeros(rng.choice([1, 2**19])))))
        session.post(rng.choice([sender, receiver, third]), Toy("fail", "now"))
        if rng.random() < 0.5:
            with pytest.raises(RemoteError):
                session.gather(dict.fromkeys(session.workers, Toy("echo", None)))
        session.abort()
        session.post(sender, Toy("send", (receiver, ("x",), turn)))
        assert ask(session, receiver, "receive", (sender, ("x",))) == turn
