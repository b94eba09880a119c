"""Private. Several models on the same splits, and the tables and figures that compare them."""
