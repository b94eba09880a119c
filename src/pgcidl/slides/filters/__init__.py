"""Private. Filters that decide which of a slide's tiles are used, one file for each.

A filter is a module here with an integer `ORDER` and a function `apply(overview: Overview)`.
Filters run by rising `ORDER`, then by name. `damage.py` is a short example.
"""
