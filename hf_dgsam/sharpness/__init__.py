"""How sharp a minimum is, in each domain and pooled."""
