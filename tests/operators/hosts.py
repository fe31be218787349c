"""The reference shop's dashboard on PostgreSQL, under each server that can hold it."""

from tests.operators.conftest import TOKENS, Client
from tests.support.processes import free_port
from tests.support.waiting import until
from tests.support.web import SAMPLE, fetch

TOKEN, PASSWORD = TOKENS["saga_dashboard_token"], "ann's password"
STANDALONE = ("waitress", "gunicorn")
MOUNTED = ("django-wsgi", "django-asgi", "flask")
SHOP = "examples.django_shop"


class Host(Client):
    """With a `prefix`, it expects a proxy in front. Only uvicorn wants that taken off the path."""

    def __init__(self, cluster, kind, prefix=""):
        self.kind, self.port = kind, free_port()
        database = cluster.config["saga_database_url"]
        cluster.environment |= cluster.shop_settings() | {"SAGA_DASHBOARD_TOKEN": TOKEN}
        if kind.startswith("django"):
            cluster.environment |= {
                "DATABASE_URL": database,
                "DJANGO_SETTINGS_MODULE": f"{SHOP}.settings",
                "DJANGO_SUPERUSER_PASSWORD": PASSWORD,
            }
            cluster.python(SHOP, "migrate")
            email = "--email=ann@example.com"
            cluster.python(SHOP, "createsuperuser", "--noinput", "--username=ann", email)
        else:
            cluster.environment["SAGA_DATABASE_URL"] = database
        gunicorn = f"gunicorn --bind 127.0.0.1:{self.port} --threads 4"
        command = {
            "waitress": f"sagas -A workers dashboard --port {self.port} --prefix={prefix}",
            "gunicorn": f"{gunicorn} --workers 2 tests.apps.mounted:plain()",
            "flask": f"{gunicorn} tests.apps.mounted:flask()",
            "django-wsgi": f"{gunicorn} {SHOP}.wsgi",
            "django-asgi": f"uvicorn --port {self.port} --root-path={prefix} "
            "--factory django.core.asgi:get_asgi_application",
        }[kind]
        script_name = {"SCRIPT_NAME": prefix} if command.startswith("gunicorn") else {}
        self.process = cluster.background(*command.split(), **script_name)
        self.base = prefix + ("" if kind in STANDALONE else "/sagas")
        self.reach_at(self.port)
        until(lambda: fetch(self.port, f"{self.base}/login")[0] or not self.process.alive)

    def reach_at(self, port):
        self.url = f"http://127.0.0.1:{port}{self.base}/"

    def start(self, key):
        """The id of a new run, which no worker takes."""
        answer = self("/api/runs", {"saga": "order", "input": SAMPLE | {"order_id": key}})
        assert answer.status == 201, answer.text
        return answer.json["id"]

    def log_in(self, page, token=TOKEN):
        if self.kind in STANDALONE:
            page.get_by_label("Token").fill(token)
        else:
            page.get_by_label("Username").fill("ann")
            page.get_by_label("Password").first.fill(PASSWORD)
        page.get_by_role("button", name="Log in").click()


def cancel(page, reason, before_confirming=lambda: None):
    """Fills in and sends the form on a run's page."""
    page.get_by_role("button", name="Cancel run").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Reason").fill(reason)
    for name in dialog.get_by_label("Your name").all():
        name.fill("ann")
    before_confirming()
    dialog.get_by_role("button", name="Confirm").click()
