"""What users write and read: flags, recipes and reports."""
