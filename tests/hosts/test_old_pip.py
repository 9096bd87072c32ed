"""Debian 12's pip, and an index that spells names as pytorch.org's does."""

import functools
import http.server
import shutil
import subprocess
import threading
import zipfile
from pathlib import Path

import pytest

from planner.hosts import agent

OLD_PYTHON = "/usr/bin/python3"
pytestmark = pytest.mark.skipif(
    not Path("/usr/share/python-wheels/pip-23.0.1-py3-none-any.whl").exists(), reason="needs Debian 12's python3-venv"
)


def publish(index, name, requires=""):
    """An empty wheel, with its metadata beside it."""
    (folder := index / name.replace("_", "-")).mkdir(parents=True)
    file, text = f"{name}-1-py3-none-any.whl", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{requires}"
    with zipfile.ZipFile(folder / file, "w") as wheel:
        for entry, content in {"METADATA": text, "WHEEL": "Wheel-Version: 1.0\n", "RECORD": ""}.items():
            wheel.writestr(f"{name}-1.dist-info/{entry}", content)
    (folder / f"{file}.metadata").write_text(text)
    (folder / "index.html").write_text(f'<!DOCTYPE html><a href="{file}" data-dist-info-metadata="true">{file}</a>')


def test_an_old_pip_is_replaced_before_it_meets_the_index(tmp_path, monkeypatch):
    import ensurepip

    if tuple(map(int, ensurepip.version().split("."))) < (23, 2, 1):
        pytest.skip("needs a Python that bundles a later pip")
    shutil.copytree(Path(ensurepip.__file__).with_name("_bundled"), tmp_path / "wheels")
    publish(tmp_path / "index", "typing_extensions")
    publish(tmp_path / "index", "torch", "Requires-Dist: typing-extensions\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        settings = {"CONFIG_FILE": "/dev/null", "INDEX_URL": f"{site}/none", "FIND_LINKS": tmp_path / "wheels"}
        for name, value in settings.items():
            monkeypatch.setenv(f"PIP_{name}", str(value))
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
        make = functools.partial(
            agent.Installation()._make_environment, OLD_PYTHON, {"index": f"{site}/index", "requirement": "torch"}
        )
        try:
            with monkeypatch.context() as unmended, pytest.raises(agent.HostError, match=r"typing.extensions"):
                unmended.setattr(agent, "_GOOD_PIP", "pip")
                make()
            make()
        finally:
            server.shutdown()
    [python] = tmp_path.glob("planner/env-*/bin/python")
    listed = subprocess.run([python, "-m", "pip", "freeze"], capture_output=True, text=True, timeout=60).stdout
    assert {"torch==1", "typing_extensions==1"} <= set(listed.split())
