"""The runtime mode: the production runtime and store, under a seeded scheduler."""
