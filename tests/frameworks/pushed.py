"""A worker, or a script, whose one app context lasts as long as the process."""

import sys
from contextlib import suppress

from celery import Task
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from tests.apps.factory import ACTIONS, Entry, create_app, db


def fail_in_sql():
    with suppress(DBAPIError):
        db.session.execute(text("SELECT 1 / 0"))


def fail_in_a_flush():
    with suppress(DBAPIError):
        db.session.add_all([Entry(id=-1), Entry(id=-1)])
        db.session.flush()


ACTIONS |= {"fail in sql": fail_in_sql, "fail in a flush": fail_in_a_flush}
flask = create_app()
flask.app_context().push()
app = flask.extensions["celery"]


class Committing(Task):
    def __call__(self, key, then):
        super().__call__(key, "")
        if then == "commit":
            db.session.commit()


def begin(key, then):
    flask.extensions["plain"].start({"key": key})
    assert then != "raise"
    if then == "commit":
        db.session.commit()


plain = app.task(name="plain")(begin)
app.task(name="custom", base=Committing)(begin)


@app.task(name="outer")
def outer(key, then):
    plain(key, "")
    db.session.commit()


if __name__ == "__main__":
    begin(*sys.argv[1:])
