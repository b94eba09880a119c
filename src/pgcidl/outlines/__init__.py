"""Private. Pathologists' outlines (annotations). They score maps, and are never training labels."""
