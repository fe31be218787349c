import functools
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Without 3.11's lock, which a forked pool process could inherit while it is held."""

        def __init__(self, function):
            super().__init__(function)
            self.lock = nullcontext()
