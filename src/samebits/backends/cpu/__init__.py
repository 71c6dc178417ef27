"""Numba kernels, compiled for the CPU they run on."""
