"""A Flask app factory with Flask-SQLAlchemy, set up as Flask's own guide to Celery has it."""

import json
import os

from celery import Celery
from flask import Flask, current_app
from flask_sqlalchemy import SQLAlchemy

from sagas import Context, Saga
from sagas.contrib.flask import Sagas
from tests.apps.client import call
from tests.apps.orders import USUAL, Order

db, extension = SQLAlchemy(), Sagas()


class Entry(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    order_id = db.Column(db.Text)
    cents = db.Column(db.Integer)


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
    db.init_app(app)
    app.extensions["celery"] = Celery("factory")
    app.extensions["celery"].config_from_object(config)
    extension.init_app(app)
    app.extensions["book"] = define()
    return app
