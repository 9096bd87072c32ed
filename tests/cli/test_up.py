"""What `planner up` decides before it calls a host. `tests/hosts` has the rest."""

import json
import random
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from planner import ConfigError, WorkerError
from planner.driver.joining import credentials_for
from planner.hosts import agent, software, ssh
from planner.hosts.cluster_file import ClusterFile
from planner.spec.folders import cache_folder
from planner.spec.jsonc import blanked, value_of

EMPTY_ZIP = "UEsFBgAAAAAAAAAAAAAAAAAAAAAAAA=="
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
    file.save()
    assert path.read_text().startswith(typed.partition('7070"')[0]) and list(tmp_path.iterdir()) == [path]
    assert [each.get("memory") or each["address"] for each in value_of(blanked(path.read_text()))["devices"]] == [
        *("8GB", "d:7070", "[fd00::5]:7071", "d:7072")
    ]
    assert (ClusterFile(path).hosts, ClusterFile(path).remove_key()) == (["d", "me@desk.lan"], False)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16", "\r\n")])
def test_comments_and_mode_outlast_any_number_of_ups(encoding, newline, tmp_path):
    typed = """// The lab.
{
  "devices": [
    {"name": "here"}, # one
    {"name": "d-1", /* two */ "address": "d:7071", "device": "cuda:1", "ssh": "d"} // three
  ],
}
"""
    (path := tmp_path / "cluster.json").write_text(typed, encoding=encoding, newline=newline)
    path.chmod(0o640)
    draw = random.Random(0)
    for _ in range(30):
        file, devices = ClusterFile(path), draw.sample(["cuda:0", "cuda:1", "cuda:2"], draw.randrange(1, 4))
        file.note(host := draw.choice("de"), host, {each: draw.randrange(7000, 8000) for each in devices}, devices)
        file.save()
        assert ClusterFile(path).cluster() == file.cluster()
    text = path.read_bytes().decode(encoding)
    assert all(comment in text for comment in ("// The lab.", '{"name": "here"}, # one', "/* two */", "// three"))
    assert (text.count("\n"), path.stat().st_mode & 0o777) == (text.count(newline), 0o640)


def test_down_tells_of_the_cached_weights_and_removes_them_if_asked(planner, tmp_path, monkeypatch):
    monkeypatch.delenv("PLANNER_CACHE_DIR")
    for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(ssh, "ask", lambda host, action, _, **given: agent.Installation().down(**given))
    (folder := cache_folder("weights")).mkdir(parents=True)
    for name in ("0.weight", "notes"):
        (folder / name).write_bytes(bytes(2048))
    assert f"KiB of cached weights stay in {folder}" in planner("down desk").out
    assert "deleted 2" in planner("down desk --remove-weights").out
    assert "weights" not in planner("down desk").out and list(folder.iterdir()) == [folder / "notes"]


def test_after_down_the_remedy_is_up_and_no_other_key_is_removed(tmp_path):
    file = ClusterFile(path := tmp_path / "cluster.json")
    file.note("desk", "desk", {"cpu": 7070}, ["cpu"])
    file.save()
    with pytest.raises(ConfigError, match="`planner up` starts it again"):
        credentials_for(file.cluster())
    file.key_path.touch()
    path.write_text(path.read_text().replace("cluster.up.key", "mine.key"))
    assert not ClusterFile(path).remove_key()


def test_what_nvidia_smi_says_is_read_or_quoted(monkeypatch):
    said = "WARNING: infoROM is corrupted at gpu 0000:01:00.0\nTesla V100, 32GB, 7.0, 550.54.14\n"
    monkeypatch.setattr(agent, "_run", lambda *_: said)
    assert agent._cards("smi") == [{"name": "Tesla V100, 32GB", "capability": [7, 0], "driver": 550}]
    said += "Unknown Error, [N/A], 550.54.14"
    with pytest.raises(agent.HostError, match="Unknown Error"):
        agent._cards("smi")


def test_a_script_in_the_home_folder_does_not_shadow_python(tmp_path, monkeypatch):
    def here(words, sent, timeout_s):
        environment = {"PATH": str(Path(sys.executable).parent) + ":/bin", "HOME": str(tmp_path)}
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True, "timeout": timeout_s}
        return subprocess.run(["sh", "-c", words[-1]], input=sent, **options)

    (tmp_path / "signal.py").write_text("raise SystemExit(3)")
    monkeypatch.setattr(ssh, "_ssh", here)
    assert ssh.ask("desk", "down", 60)["stopped"] == 0


def test_hosts_that_share_a_home_keep_their_own_torch_and_what_it_imports(tmp_path, monkeypatch):
    def run(command, *_):
        if "venv" in command:
            (command[-1] / "lib/python3/site-packages").mkdir(parents=True, exist_ok=True)
        return "[]"

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(agent, "_run", run)
    for host in "ab":
        monkeypatch.setattr(agent.socket, "gethostname", host.__str__)
        machine = software.Machine(jetson=False, cards=[], torch=OWN | {"folder": f"/{host}", "beside": ["/system"]})
        agent.Installation()._install(**software.for_machine(machine), libraries=[], extras=[], release=EMPTY_ZIP)
    assert sorted(path.read_text() for path in tmp_path.rglob("*.pth")) == ["/a\n/system", "/b\n/system"]


def test_the_drivers_libraries_are_pinned_as_it_has_them(tmp_path, monkeypatch):
    origin = {"url": "https://example.org/peft", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    for name, version in (("trl", "1.2+cpu"), ("peft", "3.dev0"), ("pandas", "4")):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (tmp_path / "peft-3.dev0.dist-info/direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(metadata, "distribution", metadata.Distribution.from_name)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert software.libraries() == ["peft @ git+https://example.org/peft@abc", "trl==1.2"]


def test_a_library_that_pip_refuses_is_left_out_and_tried_again(tmp_path, monkeypatch):
    unavailable, installs = {"b==1"}, []

    def run(command, _, problem):
        if "venv" in command:
            (command[-1] / "lib/python3/site-packages").mkdir(parents=True)
        elif "pip" in command:
            installs.append(command[-1])
            if unavailable.intersection(command):
                raise agent.HostError(problem)
        return json.dumps(command[3:]) if "-c" in command else ""

    def install(libraries, extras=()):
        installs.clear()
        torch = {"folder": "/there", "beside": [], "requirement": "torch==2.1"}
        done, refused = agent.Installation()._install(torch, ["grpcio"], libraries, list(extras), EMPTY_ZIP)
        return sorted(done["imports"]), list(refused), done["extras"]

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(agent, "_run", run)
    assert install(["a==1", "b==1", "c==1"]) == (["a", "c"], ["b==1"], [])
    unavailable.clear()
    assert install(["a==1", "b==1", "c==1"]) == (["a", "b", "c"], [], [])
    assert install(["a==1", "b==1", "c==1"]) == (["a", "b", "c"], [], []) and not installs
    install(["a==1", "b==1"], ["a==1", "B==0.5"])
    assert install(["a==2", "b==2"]) == (["a", "b"], [], ["B==0.5", "a==2"])
