"""The model, the step, the loop and its checkpoints."""
