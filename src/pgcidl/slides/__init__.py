"""Private. Pixels, tissue and tile grids."""
