"""Keys and values outside the cache."""
