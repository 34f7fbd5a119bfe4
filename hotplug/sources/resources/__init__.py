"""Files that plugins ask for: configuration, data and secrets. Each is a unit of its own."""
