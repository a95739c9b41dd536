"""From raw text to shards with provenance."""
