"""What a plugin calls to get its configuration, its secrets and its data files."""
