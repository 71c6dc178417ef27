"""Moves a checkpoint's tensors onto a back end, and records which tensors made each weight."""
