"""Generations: their modules and imports, their needs, and what they keep and clean up."""
