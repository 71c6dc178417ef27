"""The back ends. `base.py` is the interface, and each folder implements it."""
