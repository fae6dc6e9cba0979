"""Keeps a driver's test going until the pooler has changed its login."""

import itertools
import time


def through_a_rotation(current_login):
    """Yields turn numbers, up to ten turns after the first change of login."""
    first, deadline, turns_after = current_login(), time.monotonic() + 40, 0
    for turn in itertools.count():
        assert time.monotonic() < deadline, "no rotation came"
        yield turn
        turns_after += current_login() != first
        if turns_after == 10:
            return
        time.sleep(0.02)
