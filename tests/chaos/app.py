from tests.apps.across.main import app
from tests.apps.orders import order_saga

order_saga("local", queues=True, reconciled=True)
__all__ = ["app"]
