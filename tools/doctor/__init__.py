"""The acceptance test of a cluster and its storage."""
