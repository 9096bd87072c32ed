"""Tasks of one node that all see its cards."""

import re

import torch

from tests.support.launched import HEAD
from tests.support.tasks import launched_tasks

TRAIN = """
torch.manual_seed(0)
model = Net().cuda()
train(lambda x, _: model(x.cuda()).square().mean(), torch.optim.SGD(model.parameters(), lr=0.1))
torch.save({name: value.cpu() for name, value in model.state_dict().items()}, sys.argv[1])
"""


def test_three_tasks_divide_two_cards_and_train_as_one_card_does(machine, python_on, tmp_path, key):
    (tmp_path / "train.py").write_text(HEAD + TRAIN)
    python_on(cards := machine("8.6:2048,6.1:1024"), "train.py", "plain.pt")
    with launched_tasks(tmp_path, 3, f"--key {key} --use-all-devices train.py trained.pt", cards) as tasks:
        assert [task.wait(280) for task in tasks] == [0, 0, 0], (tmp_path / "rank-0").read_text()
    assert re.search(r"The cluster is \S+-0, \S+-1\.", (tmp_path / "rank-0").read_text())
    assert ["Serving" in (tmp_path / f"rank-{rank}").read_text() for rank in (1, 2)] == [True, False]
    torch.testing.assert_close(torch.load(tmp_path / "trained.pt"), torch.load(tmp_path / "plain.pt"))
