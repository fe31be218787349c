"""Each cap can fail a test."""

from itertools import count, repeat

import pytest

from tests.fuzz.caps import MEMORY, in_a_child, with_a_cpu_cap


def spin():
    for _ in count():
        pass


def test_this_folder_runs_under_the_cap_on_memory():
    assert bytes(MEMORY // 2)
    with pytest.raises(MemoryError):
        bytes(2 * MEMORY)


@pytest.mark.parametrize(
    ("test", "failure"),
    [
        (lambda: list(count()), "MemoryError"),
        (with_a_cpu_cap(spin, 0.05), "more than 0.05 s of CPU time"),
        (with_a_cpu_cap(lambda: sum(repeat(0)), 0.05), "CPU time limit exceeded"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
    ids=["memory", "python", "native", "error"],
)
def test_a_cap_fails_the_test(test, failure):
    with pytest.raises(pytest.fail.Exception, match=failure):
        in_a_child(test, memory=2**24)
