"""The GPU's kernels. Every sum here has one fixed order."""
