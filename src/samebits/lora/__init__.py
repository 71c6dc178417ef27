"""vLLM's package for adapters."""
