"""Whose fault it is that a request failed. Both cross processes, and both are told to a client."""


class RequestError(ValueError):
    """The request asks for something that cannot be done."""


class EngineError(RuntimeError):
    """The engine failed on a request that was in order."""


class Aborted(EngineError):
    """The server was told to end the request."""


def too_long(max_model_len: int, length: str) -> ValueError:
    # Clients recognise an overflow by these opening words.
    return ValueError(
        f"This model's maximum context length is {max_model_len} tokens (max_model_len), but the "
        f"prompt has {length}"
    )
