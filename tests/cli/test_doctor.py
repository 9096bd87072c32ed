import json
import socket
from types import SimpleNamespace

import pytest
import torch
import typer

from planner.cli.doctor import doctor
from planner.spec.builds import why_no_kernels


def write(folder, cluster):
    (folder / "cluster.json").write_text(json.dumps(cluster))
    return folder / "cluster.json"


def test_a_healthy_cluster_trains(cluster, tmp_path, capsys):
    doctor(write(tmp_path, cluster(2)))
    output = capsys.readouterr().out
    assert "w0 to w1" in output and "trains as in plain PyTorch" in output and "The cluster is ready." in output


def test_one_run_finds_every_problem_and_checks_the_rest(cluster, tmp_path, capsys):
    broken = cluster(2)
    broken["devices"][0]["memory"] = "900TB"
    broken["devices"][1]["device"] = "cuda:99"
    with socket.socket() as closed, pytest.raises(typer.Exit):
        closed.bind(("127.0.0.1", 0))
        broken["devices"].append({"name": "off", "address": f"127.0.0.1:{closed.getsockname()[1]}"})
        doctor(write(tmp_path, broken), timeout=2, train=False, as_json=True)
    result = json.loads(capsys.readouterr().out)
    found = {(finding["subject"], finding["status"]): finding["text"] for finding in result["findings"]}
    assert not result["ok"]
    assert "is free" in found["w0", "warning"]
    assert "There is no cuda:99" in found["w1", "problem"]
    assert "nothing listens" in found["off", "problem"]
    assert any(subject == "driver to w0" for subject, _ in found)


def test_each_card_of_this_machine_without_kernels_is_named_once(tmp_path, monkeypatch, capsys):
    card = SimpleNamespace(name="GTX 1070", major=6, minor=1, is_integrated=0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75"])
    refusal = f"The worker old refused the job: {why_no_kernels(card.name, (6, 1), ['sm_75'], torch.__version__)}"
    monkeypatch.setattr("planner.driver.joining.visit", lambda *_: {"old": refusal})
    with pytest.raises(typer.Exit):
        doctor(write(tmp_path, {"devices": [{"name": "old", "device": "cuda:0"}]}), as_json=True)
    findings = json.loads(capsys.readouterr().out)["findings"]
    assert [(f["subject"], f["status"]) for f in findings] == [("old", "problem"), ("cuda:1 here", "warning")]
    assert all("cu126" in finding["text"] for finding in findings)
