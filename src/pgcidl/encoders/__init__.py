"""Private. Tile encoders: the networks that turn a tile's pixels into a feature vector."""
