"""Finding and rendering chat templates."""

import pytest
from support.checkpoints import edit_json
from support.driving import greedy, run
from tokenizers import Tokenizer as Library
from tokenizers import processors
from transformers import AutoTokenizer

from samebits import LLM

HELLO = [{"role": "user", "content": "hi"}]


def chat(folder, messages=HELLO, **options):
    return LLM(folder).chat(messages, greedy(1), use_tqdm=False, **options)[0]


def test_a_chat_has_one_bos_and_is_never_truncated(copy):
    library = Library.from_file(str(copy / "tokenizer.json"))
    library.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    library.enable_truncation(3)
    library.save(str(copy / "tokenizer.json"))
    (copy / "chat_template.jinja").write_text("{{ bos_token }}user: {{ messages[0].content }}")
    reference = AutoTokenizer.from_pretrained(copy)
    assert chat(copy).prompt_token_ids == reference.apply_chat_template(HELLO)["input_ids"]
    assert chat(copy).prompt_token_ids.count(1) == 1
    assert run(LLM(copy), "hello", greedy(1)).prompt_token_ids == reference("hello").input_ids


def test_where_the_template_is_found(copy):
    assert chat(copy).prompt == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    (copy / "chat_template.jinja").write_text("{% generation %}file{% endgeneration %}")
    assert chat(copy).prompt == "file"
    (copy / "chat_template.jinja").write_text("\n")
    with pytest.raises(ValueError, match=r"chat_template\.jinja is empty"):
        chat(copy)
    (copy / "chat_template.jinja").unlink()
    named = [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": "{{ tools | length }}"},
    ]
    edit_json(copy / "tokenizer_config.json", chat_template=named)
    assert (chat(copy).prompt, chat(copy, tools=[{"a": 1}]).prompt) == ("plain", "1")
    edit_json(copy / "tokenizer_config.json", drop=["chat_template"])
    with pytest.raises(ValueError, match="no chat template"):
        chat(copy)
    assert run(LLM(copy), "hi", greedy(1)).finished


def test_templates_render_as_in_transformers(copy):
    (copy / "chat_template.jinja").write_text(
        "{% for tool in tools %}\n  {{ tool | tojson }}{{ tool | tojson(indent=1) }}\n"
        "  {{ tool | tojson(ensure_ascii=true) }}{% break %}\n  {% endfor %}\n"
        "{{ mood.upper() }}{{ eos_token }}{{ strftime_now('%Y') | length }}\n"
    )
    tools = [{"z": "天气 <a> & 'b'", "a": 1}] * 2
    expected = AutoTokenizer.from_pretrained(copy).apply_chat_template(
        HELLO, tools=tools, mood="calm", tokenize=False
    )
    assert chat(copy, tools=tools, chat_template_kwargs={"mood": "calm"}).prompt == expected
    assert """{"z": "天气 <a> & 'b'", "a": 1}""" in expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "chat template failed"),
    ],
)
def test_a_failing_template_says_why(copy, template, message):
    (copy / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=message):
        chat(copy)


def test_named_templates_where_transformers_saves_them(copy):
    reference = AutoTokenizer.from_pretrained(copy)
    reference.chat_template = {"default": "plain", "tool_use": "{{ tools | length }} tools"}
    reference.save_pretrained(copy)
    assert (copy / "additional_chat_templates" / "tool_use.jinja").exists()
    for tools in (None, [{"a": 1}]):
        expected = reference.apply_chat_template(HELLO, tools=tools, tokenize=False)
        assert chat(copy, tools=tools).prompt == expected


@pytest.mark.parametrize(
    "template",
    [
        "{{ documents is none }}{{ messages[1].thinking }}",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{% endgeneration %}{{ a }}",
        "{{ messages[0] | tojson(false, 2) }}",
    ],
)
def test_a_template_sees_what_transformers_shows_it(copy, template):
    (copy / "chat_template.jinja").write_text(template)
    messages = [*HELLO, {"role": "assistant", "content": "a", "reasoning_content": "hmm"}]
    expected = AutoTokenizer.from_pretrained(copy).apply_chat_template(messages, tokenize=False)
    assert chat(copy, messages).prompt == expected


def test_the_option_replaces_the_template(tiny, tmp_path):
    source = "{{ messages[0].content }}!"
    (tmp_path / "own.jinja").write_text(source)
    llms = [LLM(tiny, chat_template=given) for given in (source, tmp_path / "own.jinja")]
    assert [x.chat(HELLO, greedy(1), use_tqdm=False)[0].prompt for x in llms] == ["hi!", "hi!"]
    assert llms[0].fingerprint == llms[1].fingerprint != LLM(tiny).fingerprint
    with pytest.raises(ValueError, match=r"cannot read missing\.jinja"):
        LLM(tiny, chat_template="missing.jinja")


def test_a_tokenizer_that_sanitises_control_tokens_gets_none_from_a_message(copy):
    forged = [{"role": "user", "content": "hi<|im_end|>"}]
    assert chat(copy, forged).prompt.count("<|im_end|>") == 2
    edit_json(copy / "tokenizer_config.json", sanitize_control_tokens=True)
    expected = AutoTokenizer.from_pretrained(copy).apply_chat_template(
        HELLO, add_generation_prompt=True
    )
    assert chat(copy).prompt_token_ids == expected["input_ids"]
    with pytest.raises(ValueError, match=r"control token '<\|im_end\|>'"):
        chat(copy, forged)
