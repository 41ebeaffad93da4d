"""Planning a run, and carrying it through checkpoints."""
