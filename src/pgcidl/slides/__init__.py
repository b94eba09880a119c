"""Private. Reading whole-slide images, and choosing and reading their tiles."""
