"""What application code calls: sagas, runs and their status."""
