"""The models behind a server: one that is always loaded, or several that load on demand."""
