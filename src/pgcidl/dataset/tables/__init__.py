"""Private. Label tables as people save them, read into one checked row for each slide."""
