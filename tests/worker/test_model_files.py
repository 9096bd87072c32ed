import struct

import torch

import planner
from planner.program.files import digest, mark_of, save_tensors
from planner.worker.model_files import ModelFiles
from tests.support.parity import assert_same
from tests.support.tiny import numbers
from tests.support.workers import Worker, cluster_of, revive


def stored(folder, **tensors):
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(path := folder / "model.safetensors", tensors)
    return path


def mark(tensor):
    return mark_of(tensor.dtype, tensor.shape, tensor)


def test_only_a_driver_that_has_a_weight_gets_it_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    weight, tuned, elsewhere = numbers(400, 400).bfloat16(), numbers(400, 400).bfloat16(), numbers(500, 400)
    tuned[:100], tuned[-1] = weight[:100], 7
    path = stored(tmp_path / "hub/models--a--b/snapshots/0", weight=weight, tuned=tuned, small=weight[:10])
    stored(tmp_path / "private", weight=elsewhere)
    for number, damaged in enumerate([b"", struct.pack("<Q", 2**60) + b"{}", struct.pack("<Q", 7) + b'{"a":1}']):
        path.with_name(f"{number}.safetensors").write_bytes(damaged)

    files = ModelFiles(tmp_path)
    assert [files.may_have(mark(each)) for each in (weight, weight[:10], elsewhere)] == [True, False, False]
    for each in (weight, tuned):
        assert_same(files.get(mark(each), digest(each, files.challenge)), each, 0)
    assert files.get(mark(weight), digest(weight)) is None
    assert files.get(mark(weight), digest(weight, ModelFiles(tmp_path).challenge)) is None
    assert not ModelFiles(None).may_have(mark(weight))
    path.write_bytes(path.read_bytes()[:5000])
    assert files.get(mark(weight), digest(weight, files.challenge)) is None


def test_a_worker_is_not_sent_the_weights_that_its_files_have(tmp_path, key, sent):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(300, 300, bias=False) for _ in range(2)))
    stored(tmp_path / "cache/models/mine", first=model[0].weight, second=model[1].weight)
    with torch.no_grad():
        model[1].weight[-1] += 1
    worker, x = Worker(key, options=("--cache-dir", str(tmp_path / "cache"))), torch.ones(1, 300)
    try:
        revive([worker])
        with planner.parallelize(model, cluster=cluster_of([worker])):
            output = model(x)
    finally:
        worker.kill()
    assert sent == ["1.weight"]
    assert_same(output, model(x), 1e-5)
