"""The OpenAI-compatible HTTP server. The engine runs in a process of its own."""
