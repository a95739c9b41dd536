"""Cheap evidence that a model, its data and its checkpoints are right, for before a run."""
