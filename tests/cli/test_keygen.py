import pytest

from planner.cli.keygen import keygen
from planner.errors import ConfigError
from planner.protocol.credentials import Credentials


def test_the_key_is_private_and_is_replaced_only_on_request(tmp_path, capsys):
    path = tmp_path / "cluster.key"
    keygen(path)
    first = Credentials.load(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert first.fingerprint in capsys.readouterr().out
    with pytest.raises(ConfigError, match="--force"):
        keygen(path)
    assert Credentials.load(path) == first
    keygen(path, force=True)
    assert Credentials.load(path) != first and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("name", "words"), [(".", "is a folder"), ("file/cluster.key", "Cannot write")])
def test_a_path_that_cannot_be_written_is_a_plain_error(tmp_path, name, words):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=words):
        keygen(tmp_path / name)
