"""Private. Pathologists' outlines (annotations). They score maps, or teach a model."""
