"""Requests that read a model's rows and sample nothing: embeddings, classes and scores."""
