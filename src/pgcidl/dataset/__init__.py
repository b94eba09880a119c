"""Private. Input files, label tables and splits."""
