"""Private. Predictions, their metrics and intervals."""
