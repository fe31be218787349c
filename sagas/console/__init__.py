"""For operators. Every interface uses the queries and verbs of `desk`, and shows `views`."""
