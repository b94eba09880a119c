"""Private. The models that PG-CIDL is compared with, and their shared layers."""
