"""What a model says of a slide, as immutable records."""
