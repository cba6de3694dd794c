"""Jobs on modules that are already in memory."""
