"""Devices. `base.py` is the interface; each folder implements it."""
