"""Sagas and flows whose services run in processes of their own."""
