"""Private. Pathologists' outlines. They score maps, and never enter training."""
