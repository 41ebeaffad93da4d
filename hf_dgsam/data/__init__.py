"""Loading, splitting, sampling and preparing data that has a domain column."""
