import pytest

from tests.simulation.__main__ import block, play


@pytest.mark.parametrize("first", range(0, 2000, 1000))
def test_no_schedule_breaks_a_guarantee(first):
    assert block(range(first, first + 1000)) == []


def test_a_seed_replays_exactly():
    assert play(7)[0].trace == play(7)[0].trace != play(8)[0].trace


def test_schedules_reach_long_series_of_network_errors():
    runs = (run for seed in range(1000) for run in play(seed)[0].runs.values())
    assert any(each.excused and each.omitted for run in runs for each in run.operations.values())


def test_schedules_reach_a_success_under_a_new_key():
    runs = (run for seed in range(1000) for run in play(seed)[0].runs.values())
    assert any(each.key and each.result for run in runs for each in run.operations.values())
