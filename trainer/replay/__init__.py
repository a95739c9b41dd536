"""Replay: runs steps again and compares the results, to find silent data corruption during a job or afterwards."""
