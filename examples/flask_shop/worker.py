"""For `celery -A examples.flask_shop.worker`."""

from examples.flask_shop import create_app

app = create_app().extensions["celery"]
