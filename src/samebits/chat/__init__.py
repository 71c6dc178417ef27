"""Turns a conversation into a prompt, and a reply into its parts. It knows no HTTP API."""
