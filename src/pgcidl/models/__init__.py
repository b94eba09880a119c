"""Private. A bag of vectors to a slide output. Knows only tensors."""
