"""/v1/responses. Nothing is stored, so each request brings its whole history."""
