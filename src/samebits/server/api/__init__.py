"""The APIs' request bodies and responses, in one file for each API."""
