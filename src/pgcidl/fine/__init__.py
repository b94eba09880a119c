"""Private. Maps as rasters: finer than a tile, and measured."""
