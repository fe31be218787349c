"""The admin's search and filters, under pytest-django."""

import pytest
from pydantic import BaseModel

from sagas import Saga
from tests.apps.project.bank.sagas import book
from tests.apps.project.in_the_admin import LIST, staff

pytestmark = pytest.mark.django_db


class Invoice(BaseModel):
    tenant: str
    number: str
    region: str


def test_the_list_has_the_dashboards_search_and_filters():
    saga = Saga("invoice", input=Invoice, key=("tenant", "number"), labels=["region"])
    saga.step(name="post")(lambda: None)
    both = saga.start({"tenant": "acme", "number": "17", "region": "north"})
    lower, upper = (book.start({"order_id": key}) for key in ("acme ltd 5%", "Acme"))
    reader = staff("bo", "view_run")

    def found(**given):
        return {each.id for each in reader.get(LIST, given).context["cl"].result_list}

    assert found(q="acme ltd 5%") == found(key="acme ltd 5%") == {lower.id}
    assert found(q="Ac") == found(q=upper.id) == {upper.id}
    assert found(q="17") == found(q="acme/1") == found(label="region=north") == {both.id}
    assert found(label=["region=north", "tenant=acme"], step="post", q="a") == {both.id}
    assert len(found(newer_than="15 min", since="2020-01-01", key="")) == 3
    assert found(until="2020-01-01") == found(q="ltd") == found(older_than="soon") == set()
    assert "is not a duration" in reader.get(LIST, {"older_than": "soon"}).text
    assert "Hold back" not in reader.get(f"{LIST}health/").text
    pause = {"pause": "book.debit", "reason": "outage"}
    assert reader.post(f"{LIST}health/", pause).status_code == 403
    assert staff("cy").get(f"{LIST}health/").status_code == 403
