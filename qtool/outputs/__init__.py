"""On-disk layouts: a file for each, with its constraints, its writer and its reader."""
