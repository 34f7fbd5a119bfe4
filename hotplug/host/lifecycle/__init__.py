"""A generation after its commit: its jobs, the draining of its calls, its clean-ups."""
