"""Plans a job's formats, layout, files and memory from headers alone, and refuses what cannot work."""
