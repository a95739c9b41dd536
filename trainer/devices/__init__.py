"""The mesh, and what XLA and the allocator are told."""
