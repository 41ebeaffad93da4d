"""Whole experiments: one run, sweeps, selection and reports."""
