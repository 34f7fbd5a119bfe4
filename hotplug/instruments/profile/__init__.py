"""A profile as plain data, its summary and its file formats."""
