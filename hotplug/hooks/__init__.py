"""Hook points, their implementations and the code generated for calls. Knows nothing of files."""
