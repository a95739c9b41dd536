"""A run's story as one HTML page."""
