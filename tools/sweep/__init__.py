"""Runs hyperparameter sweeps, and fits scaling laws to their results."""
