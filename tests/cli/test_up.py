"""What `planner up` decides before it calls a host. `tests/hosts` has the rest."""

import json
import random
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from planner import ConfigError, WorkerError
from planner.driver.joining import credentials_for
from planner.hosts import agent, software, ssh
from planner.hosts.cluster_file import ClusterFile
from planner.spec.folders import cache_folder
from planner.spec.jsonc import blanked, value_of

EMPTY_ZIP = "UEsFBgAAAAAAAAAAAAAAAAAAAAAAAA=="
OWN = {"version": "2.8.0", "installed_as": "2.8.0", "folder": "/there", "gpus": 1, "architectures": ["sm_75", "sm_87"]}


def python(version="3.11.2", torch=None):
    return {"path": f"/bin/python{version}", "version": version, "torch": torch}


def choose(*pythons, **found):
    return software.setup_for(software.Machine(pythons=pythons or [python()], **found))


def torch_of(chosen):
    found = chosen.request()["torch"]
    return found.get("folder") or found["index"].rpartition("/")[2]


def needs(*capabilities, driver=580, torch=None, version="3.11.2", **found):
    cards = [{"name": "card", "capability": each, "driver": driver} for each in capabilities]
    return torch_of(choose(python(version, torch), cards=cards, **found))


def test_each_host_gets_the_torch_that_its_cards_need():
    assert [needs(), needs((6, 1), (8, 6)), needs((8, 6), driver=550), needs((12, 0))] == [
        "cpu",
        *["cu126"] * 2,
        "cu130",
    ]
    assert needs((7, 5), torch=OWN) == needs(torch=OWN, jetson=True) == "/there"
    assert needs((6, 1), torch=OWN) == "cu126"
    assert needs((7, 5), torch=OWN | {"gpus": 0}) == needs((7, 5), torch=OWN | {"kind": "rocm"}) == "cu130"


def test_a_xavier_keeps_the_python_that_has_its_torch():
    stock = python("3.8.10", OWN | {"version": "2.1.0a0+41361538.nv23.06", "installed_as": "2.1.0a0+41361538.nv23.6"})
    chosen = choose(stock, python(), jetson=True, l4t=35)
    request = chosen.request()
    assert (chosen.devices, chosen.note, request["python"]["version"]) == (["cuda:0"], "", "3.8.10")
    assert request["torch"]["requirement"] == "torch==2.1.0a0+41361538.nv23.6" and "numpy<2" in request["requirements"]
    assert not chosen.can_have("transformers==5") and chosen.can_have("psutil==7") and choose().can_have("transformers")
    assert choose(stock, python()).python.version == "3.11.2"  # Elsewhere the driver's torch and libraries suit better.


@pytest.mark.parametrize(
    ("l4t", "own", "why"), [(32, None, "JetPack 4 is too old"), (35, OWN | {"version": "1.13.0"}, "1.13.0 is too old")]
)
def test_a_board_whose_torch_is_too_old_joins_with_its_cpu(l4t, own, why):
    chosen = choose(python("3.8.0", own), jetson=True, l4t=l4t)
    assert chosen.devices == ["cpu"] and why in chosen.note and torch_of(chosen) == "cpu"
    wanted = Requirement(chosen.request()["torch"]["requirement"]).specifier
    assert "2.4.1" in wanted and metadata.version("torch") in wanted and "1.13.0" not in wanted


def test_amd_and_intel_cards(monkeypatch):
    monkeypatch.setattr(software, "_drivers_torch", lambda: "2.13.0")
    beside_a_ryzen = choose(amd_chips=["gfx1036", "gfx1100"])
    assert (beside_a_ryzen.devices, torch_of(beside_a_ryzen)) == (["cuda:1"], "rocm7.2")
    assert needs(amd_chips=["gfx1100"], torch=OWN) == "rocm7.2"
    assert needs(amd_chips=["gfx1031"], torch=OWN | {"kind": "rocm", "architectures": ["gfx1031"]}) == "/there"
    assert needs((8, 6), amd_chips=["gfx1100"]) == "cu130"
    for found, why in (
        ({"amd_chips": ["gfx1036"]}, "gfx1036"),
        ({"amd_chips": ["gfx90a"], "may_use_amd": 0}, "render"),
    ):
        chosen = choose(**found)
        assert (chosen.devices, torch_of(chosen)) == (["cpu"], "cpu") and why in chosen.note
    assert choose(python(torch=OWN | {"kind": "xpu", "gpus": 2})).devices == ["xpu:0", "xpu:1"]


def test_the_agent_reads_what_the_kernel_and_a_board_tell(tmp_path, monkeypatch):
    for node, number in {0: 0, 2: 90010, 10: 110000}.items():
        (tmp_path / str(node)).mkdir()
        (tmp_path / f"{node}/properties").write_text(f"simd_count 4\ngfx_target_version {number}\n")
    (tmp_path / "release").write_text("# R32 (release), REVISION: 7.1, GCID: 29818004, BOARD: t186ref")
    for name, value in {"_AMD_NODES": tmp_path, "_JETSON_RELEASE": tmp_path / "release", "PYTHONS": ()}.items():
        monkeypatch.setattr(agent, name, value)
    monkeypatch.setattr(agent, "_DESCRIBE_TORCH", "import no_torch")
    machine = software.Machine.model_validate(agent.probe())
    assert (machine.l4t, machine.amd_chips) == (32, ("gfx90a", "gfx1100"))
    assert [(each.release, each.torch) for each in machine.pythons] == [(sys.version_info[:2], None)]


@pytest.mark.parametrize(
    ("capabilities", "options", "words"),
    [
        ([(6, 1), (12, 0)], {}, "No current build"),
        ([(12, 0)], {"driver": 570}, "580"),
        ([], {"jetson": True}, "JetPack"),
        ([(8, 6)], {"version": "3.8.10"}, "Install Python 3.10"),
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
        chosen = choose(python(torch=OWN | {"folder": f"/{host}", "beside": ["/system"]}))
        agent.Installation()._install(**chosen.request(), libraries=[], extras=[], release=EMPTY_ZIP)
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
        done, refused = agent.Installation()._install(python(), torch, ["grpcio"], libraries, list(extras), EMPTY_ZIP)
        return sorted(done["imports"]), list(refused), done["extras"]

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(agent, "_run", run)
    assert install(["a==1", "b==1", "c==1"]) == (["a", "c"], ["b==1"], [])
    unavailable.clear()
    assert install(["a==1", "b==1", "c==1"]) == (["a", "b", "c"], [], [])
    assert install(["a==1", "b==1", "c==1"]) == (["a", "b", "c"], [], []) and not installs
    install(["a==1", "b==1"], ["a==1", "B==0.5"])
    assert install(["a==2", "b==2"]) == (["a", "b"], [], ["B==0.5", "a==2"])
