"""What the user is told of captures that keep coming."""

import pytest

from tests.support.tiny import Custom, captures, numbers

pytestmark = pytest.mark.usefixtures("workers")


def test_what_changes_once_a_step_is_named(cluster):
    def loop(model, optimizer):
        for model.scale in range(9):
            for _ in range(2):
                model(numbers(4, 4)).sum().backward()

    count, [note] = captures(Custom(lambda m, x: m.chain(x) * m.scale, scale=0), loop, cluster)
    assert count == 9 and "whenever `Custom.scale` changes" in note
