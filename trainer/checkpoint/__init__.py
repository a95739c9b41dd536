"""Checkpoints that count only once they have been read back."""
