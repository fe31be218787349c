from tests.apps.factory import create_app

app = create_app().extensions["celery"]
