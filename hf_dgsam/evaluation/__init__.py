"""Scores for each domain."""
