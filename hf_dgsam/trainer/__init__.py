"""The subclasses of `Trainer`, the plan and the hooks of a run, and its checkpoints."""
