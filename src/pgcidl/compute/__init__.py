"""Private. Running an encoder forward and backward over a slide, in one process or several."""
