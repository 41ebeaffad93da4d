"""`fit`: from labelled domains to one model and an estimate, within a time limit."""
