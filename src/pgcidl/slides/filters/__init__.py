"""Private. Filters that decide which of a slide's tiles are used, one file for each.

A filter is a function `apply(overview: Overview)`, and `slides/tiling.py` lists them in their
order. `damage.py` is a short example.
"""
