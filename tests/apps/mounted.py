"""The reference shop's dashboard as a plain WSGI app, and behind a Flask app's login."""

from flask import Flask, redirect, request, session, url_for

from sagas.contrib import flask as extension
from sagas.contrib.wsgi import dashboard
from workers.celery import app as celery

LOGIN_FORM = """<form method="post">
<label>Username <input name="username"></label>
<label>Password <input name="password" type="password"></label>
<button>Log in</button></form>"""


def plain():
    return dashboard(celery)


def flask():
    app = Flask(__name__)
    app.secret_key = "tests"
    celery.loader.import_default_modules()

    @app.route("/login", methods=["GET", "POST"])
    def login():
        if request.method == "GET":
            return LOGIN_FORM
        session["user"] = request.form["username"]
        return redirect(request.args["next"])

    blueprint = extension.dashboard(
        lambda: extension.Access(session["user"], may_repair=True) if "user" in session else None,
        login_url=lambda back: url_for("login", next=back),
        log_out=lambda: session.clear(),
    )
    app.register_blueprint(blueprint, url_prefix="/sagas")
    return app
