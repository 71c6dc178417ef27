"""A back end that spreads one model over several processes, which are called ranks.

The engine's process holds no matrices. It sends every rank the same commands in the same order, and
the ranks exchange activations among themselves. A *home* is one stage of the pipeline: the ranks
that share some layers, each with a part of every matrix's outputs. No sum is ever split.
"""
