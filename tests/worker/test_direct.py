"""Tensors over torch.distributed."""

import time

import psutil
import pytest
import torch

from planner import PlannerWarning
from planner.driver.direct_links import backend_for
from planner.protocol.errors import LostError
from tests.support.toy_job import Toy
from tests.support.workers import Relay, until

DIRECT = {"default_link": {"transport": "torch.distributed"}}
TAG = ("x",)


def test_messages_arrive_whole_and_in_order_beside_the_link(open_session, cluster, workers):
    large = torch.arange(3 * 2**20, dtype=torch.float32).view(3, 1024, 1024)
    values = [
        {"turned": large.transpose(0, 2), "small": torch.ones(3), "gaps": [large[:, ::2], large[0] > 5], "size": 3},
        torch.ones(2),
        large.bfloat16(),
    ]
    # At this speed, the link would take minutes.
    with Relay(workers[1].port, bytes_per_s=100_000) as relay:
        machines = cluster() | DIRECT | {"links": [{"between": ["w2", "w0"], "transport": "tls"}]}
        machines["devices"][1]["address"] = relay.address
        session = open_session(machines)
        assert session.backends == {("w0", "w1"): "gloo", ("w1", "w2"): "gloo"}
        for value in values:
            session.post("w0", Toy("send", ("w1", TAG, value)))
            session.post("w1", Toy("pass_on", ("w0", "w2", TAG)))
        found = [session.gather({"w2": Toy("receive", ("w1", TAG))})["w2"] for _ in values]
    torch.testing.assert_close(found, values, rtol=0, atol=0)
    assert found[0]["turned"].stride() == values[0]["turned"].stride()


def test_an_abort_drops_what_is_on_its_way_and_nothing_after(open_session, cluster):
    session = open_session(cluster(2) | DIRECT)
    for number in range(3):
        session.gather({"w0": Toy("flood", ("w1", TAG, 40))})
        session.abort()
        value = torch.full((2**16,), number)
        session.post("w0", Toy("send", ("w1", TAG, value)))
        assert torch.equal(session.gather({"w1": Toy("receive", ("w0", TAG))})["w1"], value)


@pytest.mark.parametrize("fault", ["freeze", "kill"])
def test_a_lost_peer_is_named_and_the_other_serves_on(fault, open_session, cluster, workers):
    session = open_session(cluster(2) | DIRECT, timeout_s=2)
    getattr(workers[1], fault)()
    started = time.monotonic()
    with pytest.raises(LostError) as caught:
        session.gather({"w0": Toy("flood", ("w1", TAG, 40)), "w1": Toy("receive", ("w0", TAG))})
    assert (caught.value.device, time.monotonic() - started < 8) == ("w1", True)
    session.close()
    again = open_session(cluster(2) | DIRECT)
    assert (again.workers["w0"].pid, list(again.backends.values())) == (session.workers["w0"].pid, ["gloo"])


def test_bytes_that_never_come_are_blamed_on_the_link(open_session, cluster):
    session = open_session(cluster(2) | DIRECT, timeout_s=2)
    session.post("w0", Toy("announce_only", ("w1", TAG)))
    with pytest.raises(LostError, match=r"link between w0 and w1: torch\.distributed failed"):
        session.gather({"w1": Toy("receive", ("w0", TAG))})


def test_a_pair_that_cannot_meet_is_told_and_keeps_to_tls(open_session, cluster, monkeypatch):
    monkeypatch.setattr("planner.driver.direct_links.backend_for", lambda *_: "nccl")
    with pytest.warns(PlannerWarning, match="w0 and w1 cannot use torch.distributed, so their tensors go over TLS"):
        session = open_session(cluster(2) | DIRECT, timeout_s=2)
    session.post("w0", Toy("send", ("w1", TAG, torch.ones(2**16))))
    assert (session.backends, session.gather({"w1": Toy("receive", ("w0", TAG))})["w1"].sum()) == ({}, 2**16)


def test_its_ports_are_open_only_towards_the_peer_and_close_with_the_job(open_session, cluster):
    session = open_session(cluster(2) | DIRECT)
    processes = [psutil.Process(info.pid) for info in session.workers.values()]

    def listening():
        return [c.laddr for process in processes for c in process.net_connections() if c.status == "LISTEN"]

    assert len(listening()) > 2
    assert {address.ip.removeprefix("::ffff:") for address in listening()} == {"127.0.0.1"}
    session.close()
    until(lambda: len(listening()) == 2)


def test_nccl_is_for_two_gpus_that_both_have_it(open_session, cluster):
    cpu = open_session(cluster(1)).workers["w0"]
    gpu, other = (
        cpu.model_copy(update={"device_type": "cuda", "memory_pool": pool, "backends": ("gloo", "nccl")})
        for pool in "ab"
    )
    boards = [other.model_copy(update={"backends": backends}) for backends in (("gloo",), ())]
    assert [backend_for(gpu, peer) for peer in (other, gpu, cpu, *boards)] == ["nccl", "gloo", "gloo", "gloo", None]
