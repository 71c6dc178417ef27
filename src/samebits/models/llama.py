"""Llama, which is the standard decoder unchanged."""

from ..layers.decoder import StandardDecoder


class Llama(StandardDecoder):
    pass
