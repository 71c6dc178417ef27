"""GGUF files, presented under transformers' names, so that families need no GGUF code."""
