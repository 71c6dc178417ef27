"""Streaming decode, stop strings and end tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import edit_json, write_parrot
from support.driving import greedy, ids, run
from tokenizers import Tokenizer as Library
from tokenizers import decoders, models

from samebits import LLM, SamplingParams
from samebits.checkpoints.files import Files
from samebits.text.stream import TextStream
from samebits.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def bytewise(tiny):
    return Tokenizer(Files(tiny))


def pieces(tokenizer, prompt, output, **options):
    stream, released = TextStream(tokenizer, prompt, SamplingParams(**options)), []
    for token in output:
        if not stream.stopped_by:
            released.append(stream.push(token, may_stop=True))
    return [*released, stream.flush()]


def streamed(llm, prompt, params):
    llm.engine.add_request("a", prompt, params)
    outputs = []
    while llm.engine.has_unfinished_requests():
        outputs += llm.engine.step()
    return [output.outputs[0] for output in outputs]


def test_a_split_character_is_held_until_it_is_whole(bytewise, tmp_path):
    tokens = bytewise.encode("xď🙂")
    llm = LLM(write_parrot(tmp_path, [tokens]))
    texts = [x.text for x in streamed(llm, "x", greedy(6))]
    assert texts == ["", "ď", "ď", "ď", "ď", "ď🙂"]
    assert run(llm, "x", greedy(4)).outputs[0].text == "ď\ufffd"
    assert run(llm, tokens[:5], greedy(2)).outputs[0].text == "🙂"


@given(st.lists(st.integers(0, 300), max_size=30), st.booleans())
def test_any_tokens_stream_to_what_the_library_decodes(bytewise, tokens, skip):
    expected = bytewise.library.decode(tokens, skip_special_tokens=skip)
    assert "".join(pieces(bytewise, [70], tokens, skip_special_tokens=skip)) == expected


@given(st.text("abé", max_size=20), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_text_ends_at_the_first_stop_string_to_be_completed(bytewise, text, stops):
    ends = ((text[:i], stop) for i in range(len(text) + 1) for stop in sorted(stops, key=len)[::-1])
    seen, stop = next(((seen, stop) for seen, stop in ends if seen.endswith(stop)), (text, ""))
    tokens = bytewise.encode(text)
    assert "".join(pieces(bytewise, [70], tokens, stop=stops)) == seen.removesuffix(stop)
    assert (
        "".join(pieces(bytewise, [70], tokens, stop=stops, include_stop_str_in_output=True)) == seen
    )


def test_the_start_of_a_stop_string_is_withheld(tmp_path):
    llm = LLM(write_parrot(tmp_path, [["ABC", "-DE", "FG", "HIJK", "LM"]]))
    stopped = streamed(llm, "ABC", greedy(4, stop=["DEFGHIJ"]))
    assert [x.text for x in stopped] == ["-", "-", "-"]
    assert (stopped[-1].finish_reason, stopped[-1].stop_reason) == ("stop", "DEFGHIJ")
    assert [x.text for x in streamed(llm, "ABC", greedy(3, stop=["DEFGx"]))] == [
        "-",
        "-",
        "-DEFGHIJK",
    ]
    assert [x.text for x in streamed(llm, "ABC", greedy(2, stop=["DEFGHIJ"]))] == ["-", "-DEFG"]


@pytest.mark.parametrize(
    "space",
    [
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ],
        [decoders.Metaspace(), decoders.ByteFallback()],
    ],
)
def test_sentencepiece_keeps_its_leading_spaces(copy, space):
    words = ["<s>", "▁My", "▁name", "▁is", "▁Ada", "▁", "<0xC4>", "<0x8F>", "<0x0A>", "s"]
    library = Library(models.BPE({x: i for i, x in enumerate(words)}, [], byte_fallback=True))
    library.decoder = decoders.Sequence(space)
    library.add_special_tokens(["<s>"])
    library.save(str(copy / "tokenizer.json"))
    tokenizer, tokens = Tokenizer(Files(copy)), [0, 1, 2, 3, 4, 5, 6, 7, 8, 5, 4, 9]
    assert "".join(pieces(tokenizer, tokens[:4], [4])) == " Ada"
    for cut in (1, 2, 4, 5, 6, 8, 9, 10):
        completion = "".join(pieces(tokenizer, tokens[:cut], tokens[cut:]))
        assert library.decode(tokens[:cut]) + completion == library.decode(tokens)


@pytest.mark.parametrize("declared", [2, 100, 101, 102])
def test_every_declared_end_token_stops_unless_ignored(copy, declared):
    edit_json(copy / "config.json", eos_token_id=100)
    edit_json(copy / "generation_config.json", eos_token_id=[101, 102])
    llm, bias = LLM(copy), {declared: 100}
    [choice] = run(llm, "a", greedy(3, ignore_eos=False, logit_bias=bias)).outputs
    assert (choice.token_ids, choice.text) == ([declared], "")
    assert (choice.finish_reason, choice.stop_reason) == ("stop", None)
    assert run(llm, "a", greedy(3, logit_bias=bias)).outputs[0].finish_reason == "length"


@pytest.mark.parametrize(("include", "text"), [(False, "b"), (True, "bc")])
def test_stop_token_ids(bytewise, tmp_path, include, text):
    tokens = bytewise.encode("abcd")
    params = greedy(stop_token_ids=[tokens[2]], include_stop_str_in_output=include)
    [choice] = run(LLM(write_parrot(tmp_path, [tokens])), ids(tokens[:1]), params).outputs
    assert (choice.text, choice.stop_reason, choice.token_ids) == (text, tokens[2], tokens[1:3])
