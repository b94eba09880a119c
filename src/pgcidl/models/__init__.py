"""Private. Multiple instance learning models: from a slide's tile features to its logits."""
