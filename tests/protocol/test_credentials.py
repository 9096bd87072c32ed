import json
import shutil
from pathlib import Path

import pytest

from planner.errors import ConfigError
from planner.protocol.credentials import Credentials

FIXTURE = Path(__file__).parents[1] / "fixtures/v1/cluster.key"


def test_a_key_of_the_first_format_still_loads():
    assert Credentials.load(FIXTURE).fingerprint == "8af65e75b4ba"


def test_a_key_that_others_can_read_draws_a_warning(tmp_path, caplog):
    path = Path(shutil.copy(FIXTURE, tmp_path))
    path.chmod(0o600)
    assert "PRIVATE" not in repr(Credentials.load(path)) and not caplog.text
    path.chmod(0o644)
    Credentials.load(path)
    assert "chmod 600" in caplog.text


@pytest.mark.parametrize("field", ["authority", "certificate", "private_key", "version"])
@pytest.mark.parametrize("damage", ["foreign", "cut"])
def test_a_damaged_key_is_refused_without_being_quoted(tmp_path, field, damage):
    data = json.loads(FIXTURE.read_text())
    data[field] = {**Credentials.generate().model_dump(), "version": 2}[field] if damage == "foreign" else "-----BE"
    (tmp_path / "key").write_text(json.dumps(data))
    with pytest.raises(ConfigError, match="damaged") as caught:
        Credentials.load(tmp_path / "key")
    assert "BEGIN" not in str(caught.value)


def test_a_missing_key_says_how_to_get_one(tmp_path):
    with pytest.raises(ConfigError, match="planner keygen"):
        Credentials.load(tmp_path / "cluster.key")
