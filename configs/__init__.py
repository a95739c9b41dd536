"""The shipped configs, found by name."""
