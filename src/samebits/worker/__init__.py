"""An engine in a process of its own. It knows no HTTP."""
