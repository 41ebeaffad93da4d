"""Whole experiments: one run, sweeps, fit, and using saved models."""
