"""Turns images into the tiles and patches that a model's encoder takes."""
