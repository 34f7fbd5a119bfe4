"""Each kind of change that a patch can make, with the checks that it must pass."""
