"""The reference shop: four services, and the order saga that runs across them."""

import os
from pathlib import Path


def data_folder() -> Path:
    """For the providers' ledger and, without servers, the embedded database and broker."""
    return Path(os.environ.get("SHOP_DATA", ".sagas")).absolute()
