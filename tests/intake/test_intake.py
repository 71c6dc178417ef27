"""What is settled before a request runs: its seed, its prompt's length and its token rules."""

import pytest
from support.checkpoints import EOS
from support.driving import answer, greedy, random_tokens, run
from tokenizers import Tokenizer, processors

from samebits import LLM, SamplingParams
from samebits.intake import intake, prompts


def answers(llm, prompts):
    outputs = llm.generate(prompts, SamplingParams(), use_tqdm=False)
    return [(output.seed, output.outputs[0].token_ids) for output in outputs]


def test_the_engines_seed_repeats_a_run_in_any_order(tiny, llm):
    a, b, again = answers(LLM(tiny, seed=7), ["a", "b", "a"])
    other = LLM(tiny, seed=7, max_num_seqs=1)
    assert answers(other, ["b", "c"])[0] == b and answers(other, ["a", "a"]) == [a, again]
    assert len({a[0], b[0], again[0], answers(LLM(tiny, seed=8), "a")[0][0]}) == 4
    assert run(llm, "a", SamplingParams(seed=a[0])).outputs[0].token_ids == a[1] != again[1]
    assert run(other, "a", SamplingParams(seed=3)).seed == 3


def test_logprobs_go_up_to_max_logprobs(tiny, llm):
    assert len(run(llm, "a", greedy(1, logprobs=-1)).outputs[0].logprobs[0]) == 301
    limited = LLM(tiny, max_logprobs=5)
    assert len(run(limited, "a", greedy(1, logprobs=5)).outputs[0].logprobs[0]) == 5
    for asked in ({"logprobs": 6}, {"prompt_logprobs": -1}):
        with pytest.raises(ValueError, match=r"from 0 to 5 \(max_logprobs\)"):
            run(limited, "a", greedy(**asked))


@pytest.mark.parametrize(("asked", "kept"), [(10, 10), (-1, 504)])
def test_truncation_keeps_the_end_of_a_prompt(llm, asked, kept):
    prompt = random_tokens(600)
    output = run(llm, prompt, greedy(8, truncate_prompt_tokens=asked))
    assert output.prompt_token_ids == prompt[-kept:]
    assert answer(output) == answer(run(llm, prompt[-kept:], greedy(8)))


def test_truncating_a_text_keeps_its_bos(copy):
    tokenizer = Tokenizer.from_file(str(copy / "tokenizer.json"))
    bos = tokenizer.id_to_token(1)
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 1)])
    tokenizer.save(str(copy / "tokenizer.json"))
    tokenizer.enable_truncation(4, direction="left")
    output = run(LLM(copy), "abcdefg", greedy(truncate_prompt_tokens=4))
    assert output.prompt_token_ids == tokenizer.encode("abcdefg").ids


def test_a_huge_text_is_refused_before_most_of_it_is_tokenised(llm, monkeypatch):
    tokenizer, lengths = llm.engine.intake.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda x, *y: lengths.append(len(x)) or encode(x, *y))
    with pytest.raises(ValueError, match="maximum context length is 512"):
        run(llm, "word " * 10**7, greedy())
    assert sum(lengths) == prompts.PIECE


def test_a_bad_word_never_appears_though_its_beginning_may(llm):
    a, b, space = llm.get_tokenizer().encode("ab ")
    free = {
        "n": 4,
        "seed": 0,
        "max_tokens": 60,
        "temperature": 9,
        "allowed_token_ids": [a, b, space],
    }

    def text(**params):
        return "|".join(x.text for x in run(llm, "ab", SamplingParams(**free, **params)).outputs)

    assert "aba" in text() and "bb" in text()
    found = text(bad_words=["aba", " bb"])
    assert "aba" not in found and "bb" not in found and "ab" in found


def test_min_tokens_masks_the_end_token_even_under_ignore_eos(llm):
    tokens = run(llm, "hi", greedy(6, min_tokens=4, logit_bias={EOS: 100})).outputs[0].token_ids
    assert [token == EOS for token in tokens] == [False] * 4 + [True] * 2


def test_prompts_share_the_work_on_their_parameters(llm, monkeypatch):
    built, rules = [], intake.TokenRules
    monkeypatch.setattr(intake, "TokenRules", lambda *x: built.append(x) or rules(*x))
    outputs = llm.generate(["a"] * 8, greedy(2, n=4, logit_bias={7: 100}), use_tqdm=False)
    assert len(built) == 1 and outputs[-1].outputs[-1].token_ids == [7, 7]
