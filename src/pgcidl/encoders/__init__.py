"""Private. Tiles to vectors."""
