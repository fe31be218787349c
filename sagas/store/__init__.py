"""All SQL. PostgreSQL and SQLite run the same statements, which take sets of runs."""
