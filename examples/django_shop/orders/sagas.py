"""Django imports each app's `sagas.py`. This shop shares its saga with the others."""

from workers.order import order

__all__ = ["order"]
