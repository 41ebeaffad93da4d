"""`fit` beside AutoGluon and plain fine-tuning, with the same cores, time limit and held-out domains."""
