"""What is on disk, what the operator wants, and what is live."""
