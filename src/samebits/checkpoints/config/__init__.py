"""Readers for a checkpoint's JSON settings."""
