"""Private. One module per command; `pgcidl` exports their entry points."""
