"""Speculation behind the server."""

from support.checkpoints import edit_json
from support.driving import (
    greedy,
    random_tokens,
    run,
)
from support.serving import Server

from samebits import LLM

PROMPT = random_tokens(40)


def test_the_server_speculates_and_counts_it(copy):
    edit_json(copy / "generation_config.json", do_sample=False)
    config = '{"method": "ngram", "num_speculative_tokens": 3, "adaptive": false}'
    options = {"allowed_token_ids": [69, 70, 71], "max_tokens": 60}
    with Server(copy, "--speculative-config", config) as server:
        chunks = list(server.complete(PROMPT, stream=True, logprobs=0, **options))
        drafted, accepted = (
            server.metric(f"spec_decode_num_{x}_tokens_total") for x in ("draft", "accepted")
        )
    expected = run(LLM(copy), PROMPT, greedy(**options)).outputs[0]
    assert 0 < accepted < drafted
    assert "".join(x.choices[0].text for x in chunks) == expected.text
    assert sum(y for x in chunks for y in x.choices[0].logprobs.token_logprobs) == (
        expected.cumulative_logprob
    )
