"""Private. The two PG-CIDL models, and their grouping, effects, smoothing and whitening."""
