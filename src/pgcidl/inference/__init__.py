"""Private. The one path from a stored model to the result for a slide."""
