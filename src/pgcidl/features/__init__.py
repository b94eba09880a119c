"""Private. Encoding slides, and the files that hold the result."""
