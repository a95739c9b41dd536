"""What a run will need and cost."""
