from pathlib import Path
from unittest import mock

import torch

import planner
from planner.program.files import digest
from planner.worker.weight_cache import WeightCache
from tests.support.parity import assert_same


def test_the_least_recently_used_go_and_damage_is_noticed(tmp_path):
    cache = WeightCache(tmp_path, 100_000)
    tensors = [torch.full((10_000,), float(index)) for index in range(3)]
    names = list(map(digest, tensors))
    for index in (0, 1):
        cache.put(names[index], tensors[index])
    assert_same(cache.get(names[0]), tensors[0], 0)
    cache.put(names[2], tensors[2])
    assert [cache.get(name) is not None for name in names] == [True, False, True]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 100_000

    path = tmp_path / f"{names[0]}.weight"
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert cache.get(names[0]) is None
    cache.put("../outside", tensors[0])
    assert not list(tmp_path.parent.glob("outside*"))


def test_the_folder_is_not_listed_for_each_weight_and_its_files_are_private(tmp_path):
    cache = WeightCache(tmp_path, 2**30)
    with mock.patch.object(Path, "glob", autospec=True, side_effect=Path.glob) as listing:
        for tensor in torch.arange(200.0).split(1):
            cache.put(digest(tensor), tensor)
    assert listing.call_count == 1
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600] * 200


def test_a_restart_does_not_send_the_weights_again(cluster, sent):
    model, x = torch.nn.Linear(300, 301), torch.ones(1, 300)
    for expected in (["weight", "bias"], ["bias"]):
        sent.clear()
        with planner.parallelize(model, cluster=cluster(1)):
            output = model(x)
        assert sent == expected
        assert_same(output, model(x), 1e-5)
