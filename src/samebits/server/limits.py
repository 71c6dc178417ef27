"""What one request may ask for. `docs/serving.md` lists these."""

import numpy as np

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
MAX_VALUES = 1 << 22
MAX_CONTAINERS = 1 << 19  # lists, objects and keys, which cost much more to parse than numbers
MAX_MESSAGES = 16384
MAX_CHOICES = 128
MAX_PROMPTS = 1024
MAX_INPUTS = 2048  # to embed, classify or score
MAX_POOLED_VALUES = 1 << 24  # in one response
MAX_SEQUENCES = 4096  # prompts times choices
MAX_SEQUENCE_TOKENS = 1 << 25  # prompt tokens times choices
MAX_PROMPT_LOGPROBS = 1 << 22  # in one response
MAX_TOKEN_IDS = 1 << 20  # in a list that is not a prompt
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 4096
MAX_BAD_WORD_LENGTH = 256
MAX_LOGPROBS = 20  # unless max_logprobs is set
MAX_TRAINER_LOGPROBS = 100  # the same under --enable-updates, since TRL asks a teacher for 100
MAX_UNREAD_BYTES = 16 << 20  # of a stream
MAX_SCHEMA_BYTES = 2 << 20
MAX_SCHEMA_NESTING = 128  # for a schema that is sent as text


def may_break_limits(text: bytes | bytearray) -> bool:
    return len(text) > MAX_CONTAINERS or text.count(b"[") + text.count(b"{") > MAX_NESTING


def check_shape(
    text: bytes | bytearray, name: str = "the body", nesting: int = MAX_NESTING
) -> None:
    """Check JSON's size and depth before parsing it, since parsing recurses and holds the GIL."""
    if not may_break_limits(text):
        return
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    others = bytes(set(range(256)) - set(b'"[]{}:,'))
    marks = np.frombuffer(unescaped.translate(None, others), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # the marks outside strings
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    if np.cumsum(opens.astype(np.int8) - closes, dtype=np.int32).max(initial=0) > nesting:
        raise ValueError(f"{name} is nested deeper than the limit of {nesting} levels")
    if np.count_nonzero(opens | (marks == ord(":"))) > MAX_CONTAINERS:
        raise ValueError(
            f"{name} has more than the limit of {MAX_CONTAINERS} lists, objects and keys"
        )
    if np.count_nonzero(marks == ord(",")) >= MAX_VALUES:
        raise ValueError(f"{name} has more than the limit of {MAX_VALUES} values")
