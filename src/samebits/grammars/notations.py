"""Reads what a user writes by hand: a regex, or a grammar in GBNF or Lark."""

import re

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from . import limits
from .validation import objection_to

GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
GBNF_PIECE = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*|[\w-]+|\.')
ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U(000[0-9a-fA-F]{5}|0010[0-9a-fA-F]{4})|([^\w\s])|.)")
# llguidance leaves these attributes to the engine.
SAMPLING = re.compile(r"^[ \t]*[?!]?[\w-]+[ \t]*\[[^\]\n]*\btemperature\s*=", re.MULTILINE)


def regex_rule(regex: str) -> str:
    where = "structured_outputs.regex"
    limits.check_regex(regex, where)
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise ValueError(f"{where} ends in a lone backslash")
    rule = f"/{llguidance.regex_to_lark(regex, 'dw')}/"
    _check(f"start: {rule}", where)
    return rule


def lark_of(grammar: str) -> str:
    where = "structured_outputs.grammar"
    limits.at_most(limits.MAX_SOURCE_SIZE, len(grammar), "characters", where)
    if GBNF_RULE.search(grammar):
        try:
            grammar = gbnf_to_lark(_prepare_gbnf(grammar))
        except RecursionError:
            raise ValueError(f"{where} is nested too deeply") from None
        except Exception as error:  # the converter raises no narrower type
            # After the line number, the message quotes the respelled text.
            cause = re.sub(r"(?s)(?<=\d), .*|-rule(?=')", "", str(error))
            raise ValueError(f"{where} is not valid GBNF: {cause[:300]}") from None
    elif grammar.lstrip().startswith("{"):  # llguidance would read a format of its own
        raise ValueError(f"{where} must be GBNF or Lark; give a schema as structured_outputs.json")
    elif SAMPLING.search(grammar):
        raise ValueError(f"{where} cannot set a temperature; set the request's")
    _check(grammar, where)
    return grammar


def _prepare_gbnf(grammar: str) -> str:
    """Respell what llguidance's converter would misread."""

    def unescape(found: re.Match[str]) -> str:
        if not found.lastindex:
            return found[0]
        code = ord(found[3]) if found[3] else int(found[found.lastindex], 16)
        return f"\\x{code:02x}" if code < 128 else chr(code)

    def respell(found: re.Match[str]) -> str:
        piece = found[0]
        if piece in ("root", "start"):
            return f"{piece}-rule"
        if piece == ".":
            return "[\\x00-\U0010ffff]"
        return "" if piece.startswith("#") else ESCAPE.sub(unescape, piece)

    # Under a new root, a grammar without recursion becomes one lexeme, which is matched exactly.
    text = GBNF_PIECE.sub(respell, grammar) + "\nroot ::= root-rule\n"
    # A line may end with a bar, but not begin with one.
    return re.sub(r"(\s+)(\|?)", r"\2\1", text)


def _check(lark: str, where: str) -> None:
    if objection := objection_to(lark):
        # Keep the cause, without the listing of a text that the user may not have written.
        cause = re.search(r"^error: (.*)", objection, re.MULTILINE)
        first = re.sub(r"^at \d+\(\d+\): ", "", objection.partition("\n")[0])
        raise ValueError(f"{where} cannot be enforced: {(cause[1] if cause else first)[:300]}")
