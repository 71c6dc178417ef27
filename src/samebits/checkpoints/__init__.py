"""Readers for a model's files: its settings and its tensors, in every supported format."""
