import json

import pytest

from planner import Cluster, ConfigError
from planner.spec.catalogue import catalogue, device_sheet
from planner.spec.cluster import LinkSpeed
from planner.spec.schema import SCHEMA_PATH, cluster_schema
from planner.spec.units import parse_bandwidth, parse_bytes

FULL = {
    "$schema": "cluster.schema.json",
    "key": "keys/cluster.key",
    "devices": [
        {"name": "here", "device": "CPU", "threads": 1, "memory": "100kB"},
        {"name": "desk", "address": "[fd00::5]:7070", "device": "cuda", "memory": "7.5GiB"},
        {"name": "orin", "kind": "jetson-orin", "count": 3},
    ],
    "default_link": {"kind": "1GbE", "latency": 0},
    "links": [
        {"between": ["orin-1", "desk"], "bandwidth": "0.1234567Mbit/s", "latency": "1.7us"},
        {"between": ["desk", "orin"], "bandwidth": "100Mbit/s"},
        {"between": ["orin", "orin"], "kind": "wifi"},
    ],
}


def test_copies_and_their_links():
    cluster = Cluster.load(FULL)
    assert [device.name for device in cluster.devices] == ["here", "desk", "orin-0", "orin-1", "orin-2"]
    rates = {frozenset(link.between): link.bandwidth_bytes_per_s * 8 for link in cluster.links}
    assert len(rates) == len(cluster.links) == 6
    assert rates[frozenset({"desk", "orin-0"})] == 100e6
    assert rates[frozenset({"desk", "orin-1"})] == 123456.7
    assert (cluster.default_link.bandwidth_bytes_per_s, cluster.default_link.latency_s) == (941e6 / 8, 0)
    assert (cluster.device("desk").endpoint, cluster.device("desk").device) == (("fd00::5", 7070), "cuda:0")
    assert len(cluster.without("orin-1").links) == 3


def test_the_transport_is_that_of_the_link_then_the_default_then_tls():
    direct = {"transport": "torch.distributed"}
    one = Cluster.load(FULL | {"links": [{"between": ["desk", "orin"], **direct}]})
    assert [one.transport("orin-2", other) for other in ("desk", "here")] == ["torch.distributed", "tls"]
    links = [{"between": ["desk", "here"], "transport": "tls"}, {"between": ["desk", "orin"], "latency": "1ms"}]
    most = Cluster.load(FULL | {"default_link": direct, "links": links})
    assert [most.transport("desk", other) for other in ("here", "orin-0")] == ["tls", "torch.distributed"]
    assert Cluster.load(most.model_dump()) == most
    with pytest.raises(ConfigError, match=r"default_link\.transport.*'tls' or 'torch\.distributed'"):
        Cluster.load(FULL | {"default_link": {"transport": "nccl"}})


def test_a_narrower_link_overrides_only_the_speed_or_the_transport_that_it_gives():
    links = [
        {"between": ["orin", "orin"], "transport": "tls", "latency": "3ms"},
        {"between": ["orin-0", "orin-1"], "bandwidth": "8Mbit/s"},
        {"between": ["orin-0", "orin-2"], "transport": "torch.distributed"},
    ]
    found = Cluster.load(FULL | {"default_link": {"transport": "torch.distributed"}, "links": links}).links
    assert [(link.transport, link.latency_s) for link in found[:2]] == [("tls", None), ("torch.distributed", 0.003)]


def test_round_trips_are_exact(tmp_path):
    cluster = Cluster.load(FULL)
    cluster.save(tmp_path / "copy.json")
    assert Cluster.load(tmp_path / "copy.json") == cluster
    assert Cluster.load(cluster.model_dump()) == cluster.model_copy(deep=True) == cluster
    assert (
        Cluster(devices=cluster.devices, key=cluster.key, default_link=cluster.default_link, links=cluster.links)
        == cluster
    )
    assert LinkSpeed(bandwidth_bytes_per_s=1e9 / 3, latency_s=1e-5).bandwidth_bytes_per_s == 1e9 / 3


def test_the_key_is_relative_to_the_file_or_to_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "cluster.json").write_text(json.dumps(FULL))
    monkeypatch.chdir(tmp_path)
    assert Cluster.load("sub/cluster.json").key == str(tmp_path / "sub" / "keys" / "cluster.key")
    assert Cluster.load(FULL).key == str(tmp_path / "keys" / "cluster.key")


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ({"name": "a"}, r"devices\[1\].name: 'a' is the name of two devices"),
        ({"name": " "}, "cannot be a name"),
        ({"name": "two\nlines"}, "cannot be a name"),
        ({"address": "desk.lan"}, "is not HOST:PORT"),
        ({"address": "fd00::5:7070"}, r"\[fd00::5\]:7070"),
        ({"address": "http://desk:7070"}, "is not HOST:PORT"),
        ({"address": "192.168.1.300:7070"}, "neither a host name nor an IP address"),
        ({"address": "my desk:7070"}, "neither a host name nor an IP address"),
        ({"address": "desk:70700"}, "no port 70700"),
        ({"address": "0.0.0.0:7070"}, "is for listening"),
        ({"address": "A.lan:1"}, "'a' has this address too"),
        ({"address": "b.lan:1", "count": 2}, "copies cannot share one address"),
        ({"device": "gpu0"}, '"cpu" or "cuda:0"'),
        ({"threads": 0}, "at least 1"),
        ({"threads": True}, "whole number"),
        ({"count": 1024}, "1025 devices, and the limit is 1024"),
    ],
)
def test_faulty_devices(device, message):
    with pytest.raises(ConfigError, match=message):
        Cluster.load({"devices": [{"name": "a", "address": "a.lan:1"}, {"name": "b", **device}]})


@pytest.mark.parametrize(
    ("link", "message"),
    [
        ({"between": ["desk", "orni"], "latency": 0}, r"links\[1\].between\[1\]: .*Did you mean 'orin'"),
        ({"between": ["orin", "desk"], "latency": 0}, "given twice"),
        ({"between": ["desk", "desk"], "latency": 0}, "both ends"),
        ({"between": ["desk", "here"]}, "says nothing"),
        ({"between": ["desk", "here"], "kind": "10GE"}, r"links\[1\].kind: .*Did you mean '10GbE'"),
    ],
)
def test_faulty_links(link, message):
    devices = [{"name": name} for name in ("desk", "orin", "here")]
    with pytest.raises(ConfigError, match=message):
        Cluster.load({"devices": devices, "links": [{"between": ["desk", "orin"], "latency": "1ms"}, link]})


def test_the_shipped_schema_is_current():
    def keys(schema):
        return {name: sorted(part["properties"]) for name, part in {"": schema, **schema["$defs"]}.items()}

    assert keys(json.loads(SCHEMA_PATH.read_text())) == keys(cluster_schema()), "run python -m planner.spec.schema"


def test_every_figure_of_the_catalogue_can_be_read():
    for sheet in catalogue().device_kinds:
        assert parse_bandwidth(sheet.memory_bandwidth) > parse_bytes(sheet.memory)
    for sheet in catalogue().link_kinds:
        assert LinkSpeed(kind=sheet.kind).latency_s > 0
    assert device_sheet("NVIDIA GeForce RTX 3090").kind == "RTX-3090"
