"""What `--verify` does with a script's writes."""

import os
import posix
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from planner.launch.shield import Shield

NAMES = (
    "log",
    "rows",
    "best.pt",
    "model.safetensors",
    "values.npy",
    "old",
    "last",
    "moved",
    "direct",
    "traced",
    "out/run/weights",
)


def test_a_script_changes_no_file_that_existed_and_sees_its_own_changes(tmp_path, monkeypatch):
    (tmp_path / "job/out/run").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "job")
    for name in NAMES:
        Path(name).write_text("mine")
    Path("link").symlink_to("best.pt")
    Path("runs.db").touch()
    with Shield(tmp_path / "scratch").protecting():
        Path("log").write_text("new")
        with open("rows", "a") as file:
            file.write("+")
        torch.save(1, f="link")
        save_file({"a": torch.ones(1)}, "model.safetensors")
        torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), "traced")
        np.save("values.npy", np.ones(2))
        Path("old").unlink()
        Path("next").write_text("next")
        os.replace("next", "last")
        shutil.move("moved", "there")
        os.remove("link")
        os.symlink("last", "link")
        shutil.rmtree("out")
        assert not os.path.exists("out") and not Path("old").exists() and not Path("next").exists()
        os.makedirs("out/run")
        Path("out/run/weights").write_text("again")
        with closing(sqlite3.connect("runs.db")) as database:
            database.execute("create table runs (step)")
        with pytest.raises(PermissionError, match="cannot redirect"):
            posix.remove("direct")
        seen = [Path(name).read_text() for name in ("log", "rows", "last", "there", "out/run/weights")]
        assert seen == ["new", "mine+", "next", "mine", "again"]
        assert (torch.load("best.pt"), np.load("values.npy").tolist()) == (1, [1, 1])
    assert [Path(name).read_text() for name in NAMES] == ["mine"] * len(NAMES)
    assert (os.readlink("link"), Path("runs.db").read_text()) == ("best.pt", "")


def test_links_times_and_a_database_named_by_its_uri_stay(tmp_path, monkeypatch):
    (tmp_path / "job/first").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "job")
    (best := Path("first/best.pt")).write_text("mine")
    os.utime(best, (1, 1))
    Path("latest").symlink_to("first")
    Path("my runs.db").touch()
    with Shield(tmp_path / "scratch").protecting():
        Path("second").mkdir()
        Path("second/best.pt").write_text("new")
        for name, leads_to in [("latest", "second"), ("best", best), ("best", "second/best.pt")]:
            os.symlink(leads_to, "next")
            os.replace("next", name)
        assert (best.read_text(), Path("best").read_text(), os.path.lexists("next")) == ("mine", "new", False)
        shutil.copy2("best", best)
        with closing(sqlite3.connect("file:my%20runs.db?mode=rw", uri=True)) as database:
            database.execute("create table runs (step)")
        assert best.read_text() == "new"
    assert (best.read_text(), best.stat().st_mtime) == ("mine", 1)
    assert (os.readlink("latest"), Path("my runs.db").read_bytes()) == ("first", b"")
