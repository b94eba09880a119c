"""Private. The models that PG-CIDL is compared with, one in a file, and their shared layers."""
