"""What people read in an output folder, and the page of `compare`."""
