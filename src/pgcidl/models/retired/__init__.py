"""Private. Models of earlier releases. Stored ones still predict, but none can be trained."""
