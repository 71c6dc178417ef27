"""Whose fault it is that a request failed. Both cross processes, and both are told to a client."""


class RequestError(ValueError):
    """The request asks for something that cannot be done."""


class EngineError(RuntimeError):
    """The engine failed on a request that was in order."""
