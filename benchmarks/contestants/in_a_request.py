"""`start()` inside a web framework's transaction, with the run's worker beside it."""

from benchmarks.contestants import given, measure, with_sagas
from benchmarks.contestants.saga_app import app, order


def django_transaction():
    import django
    from django.conf import settings
    from django.db import transaction
    from sqlalchemy import make_url

    url = make_url(given.database)
    database = {"NAME": url.database, "USER": url.username, "HOST": url.host, "PORT": url.port}
    settings.configure(
        INSTALLED_APPS=["sagas.contrib.django"],
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}},
    )
    django.setup()
    return transaction.atomic()


def django_request():
    return django_transaction()(order.start)


def flask_request():
    from flask import Flask
    from flask_sqlalchemy import SQLAlchemy

    from sagas.contrib.flask import Sagas

    web = Flask(__name__)
    web.config["SQLALCHEMY_DATABASE_URI"] = given.database
    db = SQLAlchemy(web)
    Sagas(web, app)

    def request(input):
        with web.app_context():
            order.start(input)
            db.session.commit()

    return request


def run_all(keys):
    for key in keys:
        request({"key": key})
    with_sagas.wait_for_all()


if __name__ == "__main__":
    with_sagas.engine.migrate()
    request = {"django": django_request, "flask": flask_request}[given.framework]()
    with with_sagas.workers():
        measure(run_all)
