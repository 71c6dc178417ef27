"""The tokenizer that users get, against transformers' own."""

import shutil

import numpy as np
import pytest
import torch
from openai.types.chat import ChatCompletionMessage
from support.checkpoints import REAL, edit_json
from tokenizers import Tokenizer as Library
from tokenizers import processors
from transformers import AutoTokenizer

from samebits.chat.public_tokenizer import PublicTokenizer
from samebits.config import EngineConfig
from samebits.intake.processor import Processor
from samebits.loading.model import find_checkpoint

TEXT = "Hello, 天气 <|im_end|> isn't it ?\n"
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Well, "}]
IDS = [1, 40, 77, 2, 90]
TEMPLATE = (
    "{{ bos_token }}{{ mood }}{{ documents }}{% for m in messages %}{{ m.role }}: "
    "{{ m.thinking }}{{ m.content }}{{ eos_token }}{% endfor %}{{ add_generation_prompt }}"
)


def both(model):
    processor = Processor(find_checkpoint(model, EngineConfig()), EngineConfig())
    ours = PublicTokenizer(processor.tokenizer, processor.template)
    return ours, AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module")
def adding_bos(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("bos") / "model")
    library = Library.from_file(str(folder / "tokenizer.json"))
    library.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    library.save(str(folder / "tokenizer.json"))
    named = {"default": TEMPLATE, "tool_use": "{{ tools }}", "brief": "{{ messages | length }}"}
    edit_json(
        folder / "tokenizer_config.json",
        chat_template=[{"name": name, "template": x} for name, x in named.items()],
        extra_special_tokens=["<think>"],
    )
    return both(folder)


@pytest.fixture(scope="module")
def released():
    return both(REAL)


def chat(tokenizer, messages=CHAT, **options):
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


USES = [
    len,
    lambda t: (t.get_vocab(), t.vocab_size, t.chat_template),
    lambda t: (t.bos_token, t.eos_token, t.pad_token, t.unk_token, t.mask_token),
    lambda t: (t.bos_token_id, t.eos_token_id, t.pad_token_id, t.unk_token_id),
    lambda t: (t.special_tokens_map, t.all_special_tokens, t.all_special_ids),
    lambda t: (t.encode(TEXT), t.encode(""), t.encode(TEXT, add_special_tokens=False)),
    lambda t: (t.encode(TEXT, truncation=True, max_length=4), t.encode(TEXT, max_length=3)),
    lambda t: (t.encode(TEXT, truncation=False, max_length=4), t.tokenize(TEXT)),
    lambda t: (dict(t(TEXT)), t([TEXT, "a"]).input_ids, t([TEXT, "a"]).attention_mask),
    lambda t: t(TEXT, padding=False, return_tensors=None)["input_ids"],
    lambda t: (t.decode(IDS), t.decode(40), t.decode([]), t.decode(IDS, skip_special_tokens=True)),
    lambda t: (t.decode(np.array(IDS)), t.decode(torch.tensor([IDS])), t.decode(np.int64(40))),
    lambda t: (t.batch_decode([IDS, [40]], True), t.batch_decode(IDS), t.batch_decode([])),
    lambda t: (t.convert_ids_to_tokens(IDS, True), t.convert_ids_to_tokens(2)),
    lambda t: (t.convert_tokens_to_ids("a"), t.convert_tokens_to_ids(["a", "no such token"])),
    lambda t: (chat(t), chat(t, add_generation_prompt=True, mood="calm"), chat(t, [CHAT, CHAT])),
    lambda t: (chat(t, tools=[{"a": 1}]), chat(t, documents=[{"text": "x"}])),
    lambda t: (chat(t, chat_template="brief"), chat(t, chat_template="{{ eos_token }}")),
    lambda t: chat(t, continue_final_message=True),
    lambda t: chat(
        t, continue_final_message=True, chat_template="{{ messages[-1].content | trim }}."
    ),
    lambda t: chat(t, [ChatCompletionMessage(role="assistant", content="a", reasoning="b")]),
    lambda t: (dict(t.apply_chat_template(CHAT)), t.apply_chat_template([CHAT], return_dict=False)),
    lambda t: t.apply_chat_template(CHAT, truncation=True, max_length=5).input_ids,
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("pair", ["adding_bos", "released"])
def test_it_answers_as_transformers_does(request, pair, use):
    ours, theirs = request.getfixturevalue(pair)
    assert use(ours) == use(theirs)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda t: t([TEXT], padding=True, return_tensors="pt"), "padding, return_tensors"),
        (lambda t: t.encode(TEXT, split_special_tokens=True), "split_special_tokens"),
        (lambda t: t.encode(TEXT, truncation=True), "max_length"),
        (lambda t: t.decode(IDS, clean_up_tokenization_spaces=True), "clean_up"),
        (lambda t: t.decode([-100]), "token id"),
        (lambda t: t.apply_chat_template(CHAT, return_tensors="pt"), "return_tensors"),
        (lambda t: chat(t, tools=[len]), "each tool"),
        (lambda t: chat(t, []), "no messages"),
        (lambda t: chat(t, continue_final_message=True, add_generation_prompt=True), "false"),
        (lambda t: chat(t, continue_final_message=True, chat_template="brief"), "drops the final"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(adding_bos, use, message):
    with pytest.raises(ValueError, match=message):
        use(adding_bos[0])
