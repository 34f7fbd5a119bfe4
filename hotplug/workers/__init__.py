"""Gives forked, spawned and sibling processes a host, and keeps them in agreement."""
