"""Compares two runs of the same items, with the same noise on both sides."""
