from tests.apps import business
from tests.apps.main import app

__all__ = ["app"]
business.define()
