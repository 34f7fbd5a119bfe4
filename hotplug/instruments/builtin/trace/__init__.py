"""The parts of `trace`: finding targets, watching them, and building a tree for each call."""
