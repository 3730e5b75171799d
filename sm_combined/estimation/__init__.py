"""From a likelihood to its maximum, and a verdict on it."""
