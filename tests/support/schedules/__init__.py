"""The property test: under any schedule, each request gets exactly what it gets alone."""
