"""What runs during a hook call."""
