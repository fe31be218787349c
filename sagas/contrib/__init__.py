"""Integrations with web frameworks. Importing `sagas` imports none of them."""
