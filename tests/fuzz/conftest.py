from functools import partial
from inspect import signature

import pytest

from tests.fuzz.caps import in_a_child, with_a_cpu_cap
from tests.fuzz.shop import TOKEN, Shop


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Every test in this folder runs under the caps. `fuzzed` has capped each of its examples."""
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in signature(test).parameters}
    in_a_child(partial(test if hasattr(test, "hypothesis") else with_a_cpu_cap(test), **arguments))
    return True


@pytest.fixture
def shop(make_cluster, monkeypatch):
    """On PostgreSQL, which refuses more than SQLite does."""
    # No test waits out a lease, and a busy machine must not seem to have.
    cluster = make_cluster("postgresql", "folder", saga_dashboard_token=TOKEN, saga_lease=600)
    return Shop(cluster, monkeypatch)
