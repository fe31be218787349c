import os
from uuid import UUID

from celery import Celery
from flask import Blueprint, Flask, request, url_for
from flask.typing import ResponseReturnValue
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import sagas
from sagas.contrib.flask import Sagas
from workers import data_folder
from workers.order import order


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    order_id: Mapped[str] = mapped_column(primary_key=True)
    run_id: Mapped[str] = mapped_column(unique=True)


db = SQLAlchemy(model_class=Base)
orders = Blueprint("orders", __name__, cli_group=None)


def create_app() -> Flask:
    app = Flask(__name__)
    data_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    url = os.environ.get("DATABASE_URL") or f"sqlite:///{data_folder() / 'shop.sqlite3'}"
    app.config.update(SQLALCHEMY_DATABASE_URI=url, MAX_CONTENT_LENGTH=2 * 1024 * 1024)
    db.init_app(app)

    celery = app.extensions["celery"] = Celery("shop")
    celery.config_from_object("celeryconfig")
    sagas.install(celery, embedded=data_folder())  # needed only for the embedded broker and key
    Sagas().init_app(app)

    app.register_blueprint(orders)
    return app


@orders.cli.command("create-tables")
def create_tables() -> None:
    db.create_all()


@orders.post("/orders")
def checkout() -> ResponseReturnValue:
    """The order's row and its run commit together, or neither does."""
    try:
        body = request.get_json()
        run = order.start(body)
    except RecursionError:
        return {"error": "the body is nested too deeply"}, 400
    except sagas.InvalidInput as error:
        return {"error": str(error)}, 400
    except sagas.Conflict:
        return {"error": "this order_id belongs to another order"}, 409
    if run.created:  # not on a second click
        db.session.add(Order(order_id=body["order_id"], run_id=run.id))
    db.session.commit()
    url = url_for(".status", run_id=run.id)
    return {"status_url": url}, 202, {"Location": url}


@orders.get("/orders/<uuid:run_id>")
def status(run_id: UUID) -> ResponseReturnValue:
    placed = db.one_or_404(select(Order).filter_by(run_id=str(run_id)))
    return {"order_id": placed.order_id, "state": sagas.get(run_id).status().state}
