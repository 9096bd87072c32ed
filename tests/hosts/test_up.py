"""`planner up`, `launch`, `top` and `down`, as the tutorial has them, over real SSH."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import torch

from planner.hosts import software
from tests.support import testbed
from tests.support.sshd import SSHD, Logins
from tests.support.testbed import Host, Testbed
from tests.support.workers import ROOT

pytestmark = pytest.mark.skipif(bool(testbed.unavailable()) or not SSHD, reason="needs the test bed and OpenSSH")


@pytest.mark.timeout(900)
def test_the_tutorial_and_what_goes_wrong_around_it(tmp_path):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    up, launch, top, down = (line for language, text in blocks if language == "sh" for line in text.splitlines())
    (tmp_path / "train.py").write_text(dict(blocks)["python"])
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=True, timeout=120)
    expected, file = torch.load(tmp_path / "trained.pt"), tmp_path / "cluster.json"
    (tmp_path / "trained.pt").unlink()
    with Testbed([Host(name) for name in ("home", "desk", "orin", "off")]) as bed:
        logins = Logins(bed, ["desk", "orin"])

        def run(line):
            return bed.run("home", shlex.split(line), cwd=tmp_path, env=logins.environment, timeout_s=400)

        assert re.search(r"desk to orin.*bit/s(?s:.*)The cluster is ready", run(up))
        assert [(each["name"], each["address"]) for each in json.loads(file.read_text())["devices"]] == [
            ("desk", "desk:7070"),
            ("orin", "orin:7070"),
        ]
        workers, key = logins.processes(), json.loads((tmp_path / "cluster.up.key").read_text())["private_key"]
        assert len(workers) == 4 and not any("PRIVATE" in " ".join(each.cmdline()) for each in workers)
        allowed = {each.partition("==")[0].replace("-", "_") for each in software.libraries()}
        assert "transformers" in allowed and sum(allowed <= set(each.cmdline()) for each in workers) == 2
        assert not any("test" in each.cmdline() for each in workers)  # torchao ships a package of that name.

        run(launch.replace("launch", "launch --use-all-devices"))
        torch.testing.assert_close(torch.load(tmp_path / "trained.pt"), expected)
        assert re.search(r"desk +idle", run(top))

        file.write_text(typed := "// mine\n" + file.read_text().replace('"name": "orin"', '"name": "jetson"'))
        with pytest.raises(RuntimeError, match=r"(?s)already runs jetson.*off\.lan: .*refused\. Start sshd there"):
            run(f"{up} off.lan")
        assert (logins.processes(), file.read_text()) == (workers, typed)

        with pytest.raises(RuntimeError, match=r"desk\.lan: Its workers hold another cluster's key"):
            run("planner up desk.lan --cluster other.json")
        (tmp_path / "other.up.key").unlink()
        with pytest.raises(RuntimeError, match=r"desk\.lan: pip cannot install"):
            run("planner up desk.lan --with no-such-package")
        run("planner up orin.lan --with hypothesis")
        assert sum("hypothesis" in each.cmdline() for each in logins.processes()) == 1

        run(down)
        assert not logins.processes()
        small = [p for root in (logins.folder, tmp_path) for p in root.rglob("*") if p.is_file()]
        assert not [path for path in small if key.splitlines()[1].encode() in path.read_bytes()]
