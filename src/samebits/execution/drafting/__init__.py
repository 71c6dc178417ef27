"""Guessing tokens ahead. A guess is kept only if the model samples it anyway."""
