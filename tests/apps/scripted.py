"""A saga whose one step does what its input says, for each framework to fill in."""

from types import SimpleNamespace
from uuid import uuid4

from pydantic import BaseModel
from sqlalchemy import text

from sagas import Context, Rejected, Retry, Saga, SagaError
from sagas.core.events import Answer, Outcome

ONCE = {"retry": Retry(attempts=1)}


class Script(BaseModel):
    key: str
    lines: list[str] = []


def scripted(name, run_sql, actions=None, **options):
    """A line is SQL, or the name of an action. The result is that of the last line."""
    saga = Saga(name, input=Script, key="key")

    def reject():
        raise Rejected("as told")

    @saga.step(**ONCE, **options)
    def act(ctx: Context, key: str, lines: list[str]) -> str:
        known = {
            "reject": reject,
            "start": lambda: saga.start({"key": f"{key} child"}),
            "start_many": lambda: saga.start_many([{"key": f"{key} {n}"} for n in (1, 2)]),
            **(actions or {}),
        }
        result = None
        for line in lines:
            result = known[line]() if line in known else run_sql(ctx, line)
        return str(result)

    return saga


def on_its_connection(ctx, sql):
    result = ctx.connection.execute(text(sql))
    return result.scalar() if result.returns_rows else None


def finish(saga, *lines):
    """Runs the lines, which also serve as the key, and returns the last status."""
    return saga.start({"key": "; ".join(lines), "lines": lines}).wait(60)


def through(barrier, handler):
    """Calls `handler(connection)` behind the barrier, as a participant's first attempt."""

    def call(_finish, connection):
        try:
            handler(connection)
        except SagaError as error:
            return Answer(Outcome.UNKNOWN, str(error))
        return Answer(Outcome.DONE, value="null")

    grant = SimpleNamespace(undoes_guarded=False, idempotency_key=str(uuid4()), attempt=1)
    return barrier.run(call, grant)
