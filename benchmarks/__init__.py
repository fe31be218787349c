"""`make bench`. It starts its own servers, as the tests do."""
