"""Sources, readers and splits of data that has a domain column."""
