"""Celery: tasks, the coordinator, leases, publishing and the folder broker."""
