"""What the saga's workers, beat and the web process load."""

from importlib import import_module

import sagas
from tests.chaos.shop.client import make_app

app = make_app()
sagas.install(app)
SAGAS = dict(import_module("tests.chaos.shop.shapes").SAGAS)
if hasattr(sagas, "Finish"):
    SAGAS |= import_module("tests.chaos.shop.processes").SAGAS
