"""Reads a plugin's PEP 723 block, and checks the needs that it declares."""
