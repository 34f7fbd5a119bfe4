"""One race between strategies."""
