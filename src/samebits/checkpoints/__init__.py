"""From a model's files to its weights on a back end."""
