"""Compiles the training step for a GPU cluster without having one, and estimates the step's time."""
