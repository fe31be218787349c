"""Sagas and flows whose services run in processes of their own."""

import os
from importlib import import_module

if "TEST_SPANS" in os.environ:
    import_module("tests.apps.across.traced")
