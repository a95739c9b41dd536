"""When to save, and which steps to keep."""
