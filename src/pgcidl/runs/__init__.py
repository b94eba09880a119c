"""Private. What an output folder stores: the run, its model, and the results of its slides."""
