"""Runs sagas: takes ready work from the store, calls handlers, and commits what follows."""
