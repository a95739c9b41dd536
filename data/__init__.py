"""Token shards, their order and mixture, and the pipeline that turns them into batches. Imports no JAX."""
