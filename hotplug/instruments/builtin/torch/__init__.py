"""The profiler of torch operators, behind `--using torch`."""
