import contextlib
import json
import random

import pytest

from planner import Cluster, ConfigError, Profile
from planner.spec.files import replacing, write_text

CLEAN = """{
  "devices": [
    {"name": "b\N{LATIN SMALL LETTER U WITH DIAERESIS}ro // 1,]", "memory": "8GB"},
    {"name": "desk", "address": "desk.lan:7070"}
  ],
  "default_link": {"bandwidth": "1Gbit/s", "latency": "0.2ms"}
}
"""
COMMENTED = "// my machines\n" + CLEAN.replace('7070"}', '7070", /* "x": [\n */}, # the "fast" one').replace(
    's"}\n', 's"},\n'
)


def load(tmp_path, content, document=Cluster):
    path = tmp_path / "file.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return document.load(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_typed_file_reads_as_the_clean_one(tmp_path, encoding, newline):
    assert load(tmp_path, COMMENTED.replace("\n", newline).encode(encoding)) == Cluster.load(json.loads(CLEAN))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"memory"', '"memroy"', r"line 3, at devices\[0\].memroy: .*Did you mean 'memory'\?"),
        ('"name": "desk"', '"nmae": "desk"', r"^[^\n]*line 4.*Did you mean 'name'\?$"),
        ('"8GB"', "8", r'line 3, at devices\[0\].memory: 8 has no unit.*"8GB"'),
        ('"8GB"', "NaN", "line 3.*not a finite number"),
        ('"8GB"', "8GB", "line 3, column .*comma"),
        ('"1Gbit/s"', "1000", "line 6, at default_link.bandwidth: 1000 has no unit"),
        ('"0.2ms"', '"0.2ms",\n"latency": "1ms"', "line 7: the key 'latency' is given twice, first on line 6"),
        ('"desk.lan:7070"', "'desk.lan:7070'", "line 4, column 33: .*double quotes"),
        ('"0.2ms"}\n}', '"0.2ms"', "ends too soon"),
        ('"devices"', '"version": 2, "new": 1, "devices"', "version 2.*Upgrade"),
        ('"8GB"', "[" * 100_000, "line 3: brackets are nested deeper than the limit of 32"),
        ('"8GB"', "9" * 5000, "digits|not a number"),
    ],
    ids=range(12),
)
def test_a_mistake_is_named_with_its_place(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (b"[]", "an object"), (CLEAN.encode("cp1252"), "line 3: .*Save the file as UTF-8")],
)
def test_what_is_no_document(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, content)


def test_a_missing_file_a_folder_and_a_huge_file(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(Cluster.max_file_bytes + 1)
    for name, message in (("absent", "does not exist"), (".", "Cannot read"), ("huge", "over the limit")):
        with pytest.raises(ConfigError, match=message):
            Cluster.load(tmp_path / name)


def test_swapped_arguments(tmp_path):
    with pytest.raises(ConfigError, match="holds a cluster, where a profile is needed"):
        load(tmp_path, CLEAN, Profile)
    with pytest.raises(ConfigError, match="holds a plan, where a cluster is needed"):
        load(tmp_path, '{"format": "planner-plan"}')


def test_damaged_files_raise_only_our_error(tmp_path):
    rng = random.Random(0)
    for _ in range(1500):
        text = list(COMMENTED)
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(text))
            text[start : start + rng.choice([0, 1, 9])] = rng.choice([*'"{}[],:\\/*-0\n', "null", "\\ud800", ""])
        with contextlib.suppress(ConfigError):
            load(tmp_path, "".join(text))


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_text(tmp_path / "kept", "old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "kept") as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
    with pytest.raises(ConfigError, match="Cannot write"):
        write_text(tmp_path / "kept" / "below", "new")


def test_a_file_that_is_replaced_keeps_its_mode(tmp_path):
    (path := tmp_path / "cluster.json").touch()
    path.chmod(0o640)
    write_text(path, "{}")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("{}", 0o640)
