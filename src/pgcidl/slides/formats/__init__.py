"""One `Pyramid` for each way of reading slide files."""
