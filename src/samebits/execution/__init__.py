"""Turns spans into tokens: the forward loop, sampling and drafting."""
