"""Decrypts plugins in memory."""
