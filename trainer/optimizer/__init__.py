"""AdamW, its schedule and the loss scale."""
