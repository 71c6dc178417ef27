"""Drafters for speculative decoding. A draft is kept only if the model samples the same token."""
