"""Attention, matmuls, experts and cross-entropy on one device's arrays. They know nothing of layers."""
