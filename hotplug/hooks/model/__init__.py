"""Declarations of hook points, their implementations, and the order of those."""
