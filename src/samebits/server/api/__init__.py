"""One file for each API: its request bodies and its responses."""
