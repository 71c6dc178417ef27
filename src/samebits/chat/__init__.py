"""From a conversation to a prompt, and from the reply to its parts. It knows no API."""
