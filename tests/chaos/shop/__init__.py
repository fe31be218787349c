"""The user's code. All of it but `processes.py` also runs on release 0.1.0."""

TIMEOUT, SETTLE = 8, 3  # of every operation
CLIENT_TIMEOUT = 3
DELAY = 1
MAX_IN_FLIGHT, PER_SECOND = 2, 3
