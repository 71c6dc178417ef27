"""vLLM's keywords that samebits has no field for: which are accepted, and which are refused."""
