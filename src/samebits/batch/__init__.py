"""OpenAI batch files, answered by the server's own handler."""
