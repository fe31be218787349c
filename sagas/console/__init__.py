"""For operators. Every interface asks `AdminService`, and shows `views`."""
