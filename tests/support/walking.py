"""Follows a written grammar byte by byte, without a model."""

import llguidance
import numpy as np

from samebits import StructuredOutputsParams
from samebits.chat.tools import Functions, schemas_of, strict_names
from samebits.grammars.limits import LIMITS
from samebits.grammars.rules import Constraint, write_grammar

END = 256


class Bytes:
    eos_token_id, bos_token_id = END, None
    tokens = (*(bytes([i]) for i in range(END)), b"<end>")
    special_token_ids = (END,)

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


BYTES = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Bytes()))
WEIGHTS = np.ones(END + 1)  # leaning towards whatever ends a value
WEIGHTS[128:END] = WEIGHTS[list(b" \t\r\n")] = 0.05
WEIGHTS[[END, *b'"]},@.']] = 10


def grammar_for(functions=None, **form):
    form = StructuredOutputsParams(**form) if form else None
    return write_grammar(Constraint(form=form, functions=functions))


def functions_for(schemas, strict=(), required=True, parallel=False):
    tools = [
        {"function": {"name": name, "parameters": schema, "strict": name in strict}}
        for name, schema in schemas.items()
    ]
    return Functions(
        schemas=schemas_of(tools), strict=strict_names(tools), required=required, parallel=parallel
    )


def matcher_for(grammar, tokenizer=BYTES):
    matcher = llguidance.LLMatcher(tokenizer, grammar.lark, log_level=0, limits=LIMITS)
    assert not matcher.get_error() and not matcher.get_grammar_warnings()
    return matcher


def accepts(grammar, text):
    matcher = matcher_for(grammar)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def random_answers(grammar, count=12):
    rng, start = np.random.default_rng(0), matcher_for(grammar)
    for _ in range(count):
        matcher, answer = start.deep_copy(), bytearray()
        while True:
            weights = WEIGHTS * (np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0)
            assert not matcher.get_error() and len(answer) < 10_000
            if (token := int(rng.choice(END + 1, p=weights / weights.sum()))) == END:
                break
            matcher.consume_token(token)
            answer.append(token)
        yield answer.decode()
