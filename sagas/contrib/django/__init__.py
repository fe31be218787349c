"""The Django app. Add "sagas.contrib.django" to INSTALLED_APPS."""

from sagas.contrib.django.barrier import Barrier

__all__ = ["Barrier"]
