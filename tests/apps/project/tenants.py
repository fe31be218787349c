"""With a schema for each tenant, beside a worker. Run by pytest."""

import django
from django.db import transaction
from sqlalchemy import text

django.setup()

from sagas.contrib.django import Barrier  # noqa: E402
from sagas.runtime import registry  # noqa: E402
from tests.apps.project.bank.sagas import on_default, script  # noqa: E402
from tests.apps.scripted import finish, through  # noqa: E402
from tests.support.tenants import AS_BEFORE, AS_TENANT, HOLD, WHO  # noqa: E402


def test_a_first_start_in_a_tenants_transaction():
    with transaction.atomic():
        on_default(None, "SET LOCAL search_path = acme")
        run = script.start({"key": "first"})
        assert run.status().state == "started"
        assert on_default(None, WHO) == "sagas acme"
    assert run.wait(60).state == "completed"


def test_a_tenants_settings_end_with_its_step():
    for lines in AS_TENANT:
        assert finish(script, *lines).state == "completed"
        assert finish(script, f"{WHO} -- {lines}").result("act") == AS_BEFORE


def test_and_with_its_barrier():
    through(Barrier(), lambda _: on_default(None, f"SET ROLE acme; {HOLD}"))
    assert on_default(None, WHO) == AS_BEFORE


def test_the_options_reach_our_own_connections():
    assert registry.current().database.execute(text("SHOW application_name"), {}) == [("shop",)]
