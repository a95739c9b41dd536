"""The Llama-family Transformer."""
