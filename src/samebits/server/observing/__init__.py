"""What an operator sees of each request: its id, a line in the log, metrics and a span."""
