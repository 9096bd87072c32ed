"""What the user is told of captures that keep coming."""

import pytest

from tests.support.tiny import Custom, captures, numbers

pytestmark = pytest.mark.usefixtures("workers")


def test_what_changes_once_a_step_is_named_and_runs_in_pieces(cluster):
    def loop(model, optimizer):
        for model.scale in range(9):
            for _ in range(2):
                model(numbers(4, 4)).sum().backward()

    count, [note] = captures(Custom(lambda m, x: m.chain(x) * m.scale, scale=0), loop, cluster)
    assert count == 8 and "in 3 pieces" in note and "`Custom.scale` keeps changing" in note
