"""A Flask app factory with Flask-SQLAlchemy, set up as Flask's own guide to Celery has it."""

import json
import os

from celery import Celery
from flask import Flask, current_app
from flask_migrate import Migrate
from flask_sqlalchemy import SQLAlchemy

from sagas import Context, Saga, install
from sagas.contrib.flask import Sagas
from tests.apps.client import call
from tests.apps.orders import USUAL, Order
from tests.apps.scripted import on_its_connection, scripted

db, extension = SQLAlchemy(), Sagas()


class Entry(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    order_id = db.Column(db.Text)
    cents = db.Column(db.Integer)


class Archived(db.Model):
    __bind_key__ = "archive"
    id = db.Column(db.Integer, primary_key=True)


def enter_apart():
    with db.engine.begin() as connection:
        connection.execute(db.insert(Entry))


ACTIONS = {
    "enter": lambda: db.session.add(Entry()),
    "enter apart": enter_apart,
    "count": lambda: Entry.query.count() + Archived.query.count(),
    "archive": lambda: db.session.add(Archived()),
    "flush": db.session.flush,
    "commit": db.session.commit,
}


def define():
    book = Saga("book", input=Order, key="order_id")

    @book.step(atomic=True, **USUAL)
    def debit(ctx: Context, order_id: str, cents: int) -> int:
        db.session.add(Entry(order_id=order_id, cents=-cents))
        if order_id == "commits":
            db.session.commit()
        call("debit", ctx, order_id)
        return cents

    @debit.compensate(atomic=True)
    async def credit(order_id: str, result: int) -> None:
        db.session.add(Entry(order_id=order_id, cents=result))

    @book.step(**USUAL)
    def ship(ctx: Context, order_id: str) -> str:
        call("ship", ctx, order_id, Entry.query.filter_by(order_id=order_id).count())
        return current_app.config["CARRIER"]

    return book


def create_app(config=None):
    config = dict(config or json.loads(os.environ["TEST_CONFIG"]))
    app = Flask(__name__)
    app.config.update(SQLALCHEMY_DATABASE_URI=config.pop("saga_database_url"), CARRIER="post")
    app.config.update(SQLALCHEMY_BINDS={"archive": config.pop("archive", "sqlite://")})
    app.config.update(config.pop("flask", {}))
    if "own_database" in config:
        config["saga_database_url"] = config.pop("own_database")
    db.init_app(app)
    Migrate(app, db)
    app.extensions["celery"] = Celery("factory")
    app.extensions["celery"].config_from_object(config)
    install(app.extensions["celery"], embedded=config.pop("embedded", None))
    extension.init_app(app)
    app.extensions["book"] = define()
    app.extensions["atomic"] = scripted("atomic", on_its_connection, ACTIONS, atomic=True)
    app.extensions["plain"] = scripted("plain", None, ACTIONS)
    return app
