"""Structured outputs: a constraint becomes a grammar, and a grammar a mask for each token."""
