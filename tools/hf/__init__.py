"""Exports checkpoints to Hugging Face's format, and imports models from it."""
