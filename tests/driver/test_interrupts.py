import signal
import sys

import pytest

from planner.driver.interrupts import InterruptedTwice, InterruptHold, uninterrupted


@pytest.fixture(autouse=True)
def _ordinary_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_waits_for_the_outermost_block_and_a_second_does_not():
    done = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
        done.append(True)
    assert done
    with pytest.raises(InterruptedTwice), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)


def test_holds_of_functions_that_raised_leave_ctrl_c_as_it_was():
    def abandoned():
        return InterruptHold(sys._getframe())

    for hold in [abandoned(), abandoned()]:
        hold.release()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    abandoned()
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
