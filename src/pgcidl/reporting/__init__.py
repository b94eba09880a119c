"""Private. Per-slide files, figures and the HTML report."""
