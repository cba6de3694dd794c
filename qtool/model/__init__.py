"""Models without their weights, and the means to run them one block at a time."""
