"""Files: sources, lazy tensor reads, shard writes, and atomic publishing."""
