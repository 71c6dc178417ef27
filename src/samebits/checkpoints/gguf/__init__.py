"""GGUF files, presented under transformers' names, so that no family knows of them."""
