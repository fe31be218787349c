"""`make chaos`: runs of every shape while everything around them fails."""
