from tests.apps.main import app  # noqa: F401
from tests.apps.scripted import on_its_connection, scripted

scripted("script", on_its_connection, atomic=True)
