"""Several engines on Ray Serve. Nothing outside this package imports Ray."""
