"""Where the runtime meets Celery: its tasks, its part in a worker, and what is private."""
