VERSION = "0.1.0"
SIGNATURE = "Trained with hf_dgsam"
"""Stands in the recipe and the card that a run writes."""
