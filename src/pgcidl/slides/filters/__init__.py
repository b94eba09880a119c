"""Private. Filters that decide which tiles of a grid are used, one file for each."""
