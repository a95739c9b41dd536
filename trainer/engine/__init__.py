"""Runs the model on a mesh: the layer loops, FSDP, overlap of collectives, pipelining and activation checkpointing."""
