"""Compiling a step for a cluster that is not there."""
