import logging
import os
import subprocess
import sys

from click.testing import CliRunner

from sagas.runtime.logs import log_damage
from tests.simulation.__main__ import block, main, play
from tests.simulation.runtime.network import unavailable


def test_no_schedule_breaks_a_guarantee(open_server, database):
    with open_server(database) as server:
        assert block(range(20, 23 if database == "sqlite" else 21), server) == []


def test_a_seed_replays_on_postgresql(open_server):
    with open_server("postgresql") as server:
        first, other, again = (play(seed, server)[0].trace for seed in (8, 4, 8))
    assert first == again != other


def test_a_seed_replays_in_another_process():
    """Whose strings have other hashes."""
    arguments, env = ["--mode", "sqlite", "--seed", "2"], os.environ | {"PYTHONHASHSEED": "random"}
    command = [sys.executable, "-m", "tests.simulation", *arguments]
    trace = CliRunner().invoke(main, arguments).output
    assert "faults have stopped" in trace
    assert subprocess.check_output(command, env=env, text=True) == trace


def test_an_outage_is_not_logged_as_damage_to_a_run(caplog):
    log_damage("a", unavailable())
    log_damage("b", ValueError())
    assert [each.levelno for each in caplog.records] == [logging.WARNING, logging.ERROR]
