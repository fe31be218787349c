import pytest
from pydantic import BaseModel, SecretStr

from sagas import Saga
from sagas.console.admin_service import AdminService
from sagas.console.checkup import check


class Job(BaseModel):
    key: str
    tenant: str | None = None
    items: list[int] = []
    tags: list[str] = []
    card: SecretStr = SecretStr("tok_secret")


JOB = {"key": "k"}


def new_saga(name="process", **options):
    return Saga(name, input=Job, key="key", **options)


def states(status):
    return {name: step.state for name, step in status.steps.items()}


def check_errors():
    return [each for each in check(AdminService()).errors if "in flight" in each]


@pytest.fixture
def calls():
    return []
