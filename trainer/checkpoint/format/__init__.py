"""What a stored step is made of: its records, arrays, fingerprints and lineage, and how to read and check them."""
