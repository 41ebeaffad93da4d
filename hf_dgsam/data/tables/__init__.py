"""Columns of a data set: reading them quickly, encoding names and numbers, and where the data came from."""
