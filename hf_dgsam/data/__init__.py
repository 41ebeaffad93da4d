"""Loading and splitting data that has a domain column."""
