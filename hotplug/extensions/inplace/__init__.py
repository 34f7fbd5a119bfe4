"""The `patch` setting: applies a save to the program's own modules, in place or not at all."""
