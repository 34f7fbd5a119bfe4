"""`around`: wrappers for the functions of a program that has no hook points."""
