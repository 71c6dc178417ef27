"""The arithmetic. Every sum here has one order."""
