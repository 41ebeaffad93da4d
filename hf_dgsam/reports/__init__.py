"""What a run leaves, and the reports that are made from it."""
