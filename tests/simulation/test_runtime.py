import logging
import os
import subprocess
import sys

from sagas.runtime.logs import log_damage
from tests.simulation.__main__ import block, play
from tests.simulation.runtime.network import unavailable


def test_no_schedule_breaks_a_guarantee(open_server, database):
    with open_server(database) as server:
        assert block(range(16) if database == "sqlite" else range(16, 19), server) == []


def test_a_seed_replays_exactly(open_server, database):
    with open_server(database) as server:
        first, other, again = (play(seed, server)[0].trace for seed in (1, 2, 1))
    assert first == again != other


def test_a_seed_replays_in_another_process():
    command = [sys.executable, "-m", "tests.simulation", "--mode", "sqlite", "--seed", "6"]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": each}) for each in "12"
    )
    assert first == second
    assert b"faults have stopped" in first


def test_an_outage_is_not_logged_as_damage_to_a_run(caplog):
    log_damage("a", unavailable())
    log_damage("b", ValueError())
    assert [each.levelno for each in caplog.records] == [logging.WARNING, logging.ERROR]
