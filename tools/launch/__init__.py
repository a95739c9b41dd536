"""Starts the processes of a job and keeps it alive."""
