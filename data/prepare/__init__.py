"""Turns raw text into shards with provenance, and traces and redacts their documents."""
