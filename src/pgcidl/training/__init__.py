"""Private. Fitting a model on frozen features or end to end, fold by fold."""
