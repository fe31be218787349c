"""The production state machine under a seeded scheduler. See docs/reliability.md."""
