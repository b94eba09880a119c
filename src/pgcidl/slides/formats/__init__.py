"""Private. Readers of slide file formats, each a subclass of `Pyramid`."""
