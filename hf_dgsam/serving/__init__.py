"""Using saved models: scores, predictions, sharpness and soups."""
