"""Readers for a checkpoint's weights files."""
