"""Decides which positions run in each step. Integers only: no tensors and no text."""
