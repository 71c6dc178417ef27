"""How large a constraint may be, and what it may cost."""

import re

import llguidance

# The limits of a grammar's process. Times are CPU time.
COMPILE_SECONDS = 1.5
TOKEN_SECONDS = 0.5
MEMORY_BYTES = 256 << 20
MEMORY_BYTES_A_MATCHER = 32 << 20  # extra memory for each output's and draft's matcher
STACK_BYTES = 8 << 20

# These are checked before llguidance sees anything.
MAX_CHOICES = 20_000  # also the limit for an enum
MAX_PROPERTIES = 5_000  # of one object
MAX_OPTIONAL = 2_000  # each optional property adds to a mask's cost
MAX_NESTING = 120  # llguidance's JSON reader stops at 128
MAX_DEPTH = 256  # llguidance follows references on the native stack
MAX_FUNCTIONS = 512
MAX_DATA_SIZE = 2**21  # characters of all schemas, or of all choices
MAX_SOURCE_SIZE = 2**18  # characters of a regex or a grammar
MAX_REPETITIONS = 2_000  # memory grows with their square

# Enough for the sizes above, and little more, since these bound the time that a mask can take.
LIMITS = llguidance.LLParserLimits(
    max_items_in_row=25_000,
    step_max_items=500_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=1_000_000,
    verbose_errors=False,
)

_NOT_REPETITIONS = re.compile(r"\\.|\(\?|\[(?:\\.|[^\[\]\\])*\]", re.DOTALL)


def at_most(limit: int, count: int, things: str, where: str) -> None:
    if count > limit:
        raise ValueError(f"{where} has {count:,} {things}; the limit is {limit:,}")


def check_regex(regex: str, where: str) -> None:
    at_most(MAX_SOURCE_SIZE, len(regex), "characters", where)
    bare = _NOT_REPETITIONS.sub("", regex)
    at_most(MAX_REPETITIONS, sum(map(bare.count, "?*+{")), "repetition operators", where)
