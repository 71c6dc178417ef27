"""Devices, and how work and data reach them."""
