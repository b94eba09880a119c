"""Private. Fitting a model, and the folder that stores it."""
