"""What `planner up` decides before it calls a host. `tests/hosts` has the rest."""

import json

import pytest

from planner import ConfigError, WorkerError
from planner.hosts import software, ssh
from planner.hosts.cluster_file import ClusterFile

OWN = {"version": "2.8.0", "installed_as": "2.8.0", "folder": "/there", "gpus": 1, "architectures": ["sm_75", "sm_87"]}


def needs(*capabilities, driver=580, torch=None, jetson=False):
    cards = [{"name": "card", "capability": each, "driver": driver} for each in capabilities]
    found = software.for_machine(software.Machine(jetson=jetson, cards=cards, torch=torch))["torch"]
    return found.get("folder") or found["index"].rpartition("/")[2]


def test_each_host_gets_the_torch_that_its_cards_need():
    assert [needs(), needs((6, 1), (8, 6)), needs((8, 6), driver=550), needs((12, 0))] == [
        "cpu",
        *["cu126"] * 2,
        "cu130",
    ]
    assert needs((7, 5), torch=OWN) == needs(torch=OWN, jetson=True) == "/there"
    assert needs((6, 1), torch=OWN) == "cu126"
    assert needs((7, 5), torch=OWN | {"gpus": 0}) == "cu130"


@pytest.mark.parametrize(
    ("capabilities", "options", "words"),
    [
        ([(6, 1), (12, 0)], {}, "No current build"),
        ([(12, 0)], {"driver": 570}, "580"),
        ([], {"jetson": True}, "JetPack"),
    ],
)
def test_a_host_that_no_build_serves_is_told_why(capabilities, options, words):
    with pytest.raises(WorkerError, match=words):
        needs(*capabilities, **options)


def test_names_are_never_options():
    for host in ("-oProxyCommand=x", "a b", ""):
        with pytest.raises(ConfigError, match="cannot be a host"):
            ssh.check_destination(host)
    with pytest.raises(ConfigError, match="names no package"):
        software.extras(["--pre"])
    assert software.extras(["absent[x]>=2", "pytest"]) == ["absent[x]>=2", f"pytest=={pytest.__version__}"]


def test_a_file_keeps_all_that_its_user_typed(tmp_path):
    typed = '{"key": "k", "devices": [{"name": "desk", "memory": "8GB"}, // mine\n {"name": "d", "address": "d:7070"}]}'
    (path := tmp_path / "cluster.json").write_text(typed)
    file = ClusterFile(path)
    assert file.note("me@desk.lan", "fd00::5", {"cuda:0": 7071}, ["cuda:0"]) == ["desk.2"]
    assert file.note("d", "d", {"cuda:0": 7070, "cuda:1": 7072}, []) == ["d", "d-1"]
    assert file.save().read_text() == typed
    assert [each.get("memory") or each["address"] for each in json.loads(path.read_text())["devices"]] == [
        *("8GB", "d:7070", "[fd00::5]:7071", "d:7072")
    ]
    assert (ClusterFile(path).hosts, ClusterFile(path).remove_key()) == (["d", "me@desk.lan"], False)
