"""The code behind the commands that verify, benchmark and draw."""
