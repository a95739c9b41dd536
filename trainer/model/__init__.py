"""The model, in Flax NNX. Start reading at transformer.py."""
