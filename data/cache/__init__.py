"""The node cache: ranges of shards, read ahead onto a host's local disk."""
