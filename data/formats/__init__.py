"""Readers of the shard formats, and the writer of our own."""
