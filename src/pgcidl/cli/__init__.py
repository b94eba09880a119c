"""Private. Parse, call one workflow, print."""
