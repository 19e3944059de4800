"""How the end of a backend is put into words."""

import pytest

from gateway.backend.log import describe_exit


@pytest.mark.parametrize(
    ("status", "was_up", "words"),
    [
        (0, True, "was told to stop by another program"),
        (0, False, "exited with status 0"),  # as after `--version` in `args`
        (1, True, "exited with status 1"),
        (255, True, "exited with status 255"),
        (-9, True, "was ended by signal 9 (Killed"),
        (143, True, "was ended by signal 15 (Terminated"),
    ],
)
def test_an_exit_says_who_ended_it(status, was_up, words):
    assert describe_exit(status, was_up).startswith(words)
