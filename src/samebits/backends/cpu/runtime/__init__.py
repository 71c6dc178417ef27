"""Compiles kernels, and runs lists of calls to them on several threads."""
