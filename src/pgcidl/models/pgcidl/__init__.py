"""Private. PG-CIDL: grouping, effects, and the model that joins them."""
