"""Runs the model fast on a mesh: the loops over the layers, gathering weights, overlap, the pipeline and remat."""
