"""Parameters, FLOPs and memory, from what the parts of a model declare."""
