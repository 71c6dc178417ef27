"""Each family's calls, through its real template as trl ships it, and under a grammar."""

import json
import re
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import pytest
from support.checkpoints import write_model
from support.driving import greedy
from support.walking import accepts, functions_for, random_answers
from tokenizers import Tokenizer

from samebits import LLM, StructuredOutputsParams
from samebits.chat.capabilities import effort_variables
from samebits.chat.formats import CALL_FORMATS, HERMES, THINKING, ReplyFormat
from samebits.chat.reply import Reply
from samebits.chat.turn import ChatTurn, ReplyRules, prepare_prompt
from samebits.grammars.rules import Constraint, Grammar, write_grammar

REAL = Path(find_spec("trl").origin).parent / "chat_templates"
INVOKING = """{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}
{%- if m.tool_calls %}<TAGSECTION>
{% for x in m.tool_calls %}<TAGinvoke name="{{ x.function.name }}">
{% for key, value in x.function.arguments.items() %}<TAGparameter name="{{ key }}">
{{- value if value is string else value | tojson }}</TAGparameter>
{% endfor %}</TAGinvoke>
{% endfor %}</TAGSECTION>{% endif %}{% endfor %}{{ "assistant:" if add_generation_prompt }}"""
INVOKING = INVOKING.replace("m in messages", 'm in messages if m.role != "developer"')
# These have the habits of templates that trl lacks.
OWN = {
    "nine characters": """{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{%- for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] [{% for x in m.tool_calls %}
{%- if x.id | length != 9 %}{{ raise_exception("nine") }}{% endif %}
{{- (x.function | tojson)[:-1] }}, "id": "{{ x.id }}"}{{ "]" if loop.last else ", " }}{% endfor %}
{%- elif m.role == "tool" %}{% if m.tool_call_id | length != 9 %}{{ raise_exception("nine") }}
{%- endif %}<|end|>{{ m.tool_call_id }} {{ m.content }}
{%- elif m.role == "assistant" %}{{ m.content }}{% else %}[INST]{{ m.content }}[/INST]{% endif %}
{%- endfor %}""",
    "kimi": """{{ tools | tojson }}{% for m in messages %}<|im_{{ m.role }}|>
{%- if m.role == "tool" %}## Return of {{ m.tool_call_id }} {% endif %}{{ m.content }}
{%- if m.tool_calls %}<|tool_calls_section_begin|>{% for x in m.tool_calls %}<|tool_call_begin|>
{{- x.id }}<|tool_call_argument_begin|>{{ x.function.arguments | tojson }}<|tool_call_end|>
{%- endfor %}<|tool_calls_section_end|>{% endif %}{% endfor %}
{{- "<|im_assistant|>" if add_generation_prompt }}""",
    "minimax": INVOKING.replace("SECTION", "minimax:tool_call").replace("TAG", ""),
    **{
        name: INVOKING.replace("SECTION", section)
        .replace("TAG", "｜DSML｜")
        .replace('{{ key }}"', '{{ key }}" string="{{ (value is string) | tojson }}"')
        for name, section in (("dsml", "function_calls"), ("dsml 4", "tool_calls"))
    },
    "joins arguments": """{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}
{%- for x in m.tool_calls %}{{ "<tool_call>" + x.function.arguments }}{% endfor %}<|end|>
{%- endfor %}{{ "assistant:" if add_generation_prompt }}""",
}
FORMATS = {
    "Hermes": "qwen2_5 qwen3 smollm2 gemma gemma3 phi3 deepseek_r1_distill mistral_v2 olmo3_think",
    "XML": "qwen3_5_think qwen3_5_nothink nemotron_3_nano qwen3_coder",
    "GLM 4.5": "glm4moe",
    "GLM 4.7": "glm4_7 glm5_3_flash",
    "DeepSeek 3": "deepseekv3_v3",
    "DeepSeek 3.1": "deepseekv3_v6",
    "Inkling": "inkling",
    "MiniMax": "minimax",
    "Kimi K2": "kimi",
    "Gemma 4": "gemma4 gemma4_v10",
    "Harmony": "gptoss",
    "LFM2": "lfm2 lfm2_v3 lfm2_2_5_v4",
    "OLMo 3": "olmo3_instruct",
    "Mistral": "mistral_medium_3_5",
    "Phi-4-mini": "phi4_mini",
    "Llama 3": "llama3_1 llama3_2",
}
TEMPLATES = {own: name for name, listed in FORMATS.items() for own in listed.split()}
TEMPLATES |= {"nine characters": "Mistral, listed", "joins arguments": "Hermes"}
TEMPLATES |= {"dsml": "DeepSeek 3.2", "dsml 4": "DeepSeek 4"}
SPOT = {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]}
PROPERTIES = {
    "count": {"type": "integer", "minimum": 0, "maximum": 9},
    "flag": {"type": "boolean"},
    "mode": {"$ref": "#/$defs/Mode"},
    "note": {"anyOf": [{"type": "string", "maxLength": 12}, {"type": "null"}]},
    "spots": {"type": "array", "items": SPOT | {"additionalProperties": False}, "maxItems": 2},
    "word": {"type": "string", "pattern": "^[a-c]{2}$"},
}
SCHEMA = {
    "type": "object",
    "properties": {name: x | {"description": "Any"} for name, x in PROPERTIES.items()},
    "required": ["mode", "spots"],
    "additionalProperties": False,
    "$defs": {"Mode": {"enum": ["1", "two"]}},
}
FUNCTION = {"name": "put-it", "description": "It puts.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"count": 3, "flag": False, "mode": "1", "note": "'é\"\n}<", "spots": [{"x": True}]}
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Put it."}]


def source_of(name):
    return OWN.get(name) or (REAL / f"{name}.jinja").read_text()


@pytest.fixture(scope="module")
def template(tiny):
    with LLM(tiny) as llm:
        return llm.engine.intake.template


def prompt_for(template, name, messages, **variables):
    given = {"template": source_of(name), "template_variables": variables, "reply": ReplyRules()}
    return prepare_prompt(ChatTurn(messages=messages, tools=TOOLS, **given), template)


def exchange(*all_arguments):
    calls = [
        {"id": f"toolu_{n}-x", "type": "function", "function": {"name": "put-it", "arguments": x}}
        for n, x in enumerate(all_arguments)
    ]
    results = [{"role": "tool", "tool_call_id": x["id"], "content": "Done."} for x in calls]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *results]


def calls_in(text, form):
    reply = Reply(form, "open", functions_for({"put-it": SCHEMA}, parallel=True), b"")
    reply.feed(text, "stop")
    calls = [call["function"] for call in reply.message().get("tool_calls", ())]
    return [(call["name"], json.loads(call["arguments"])) for call in calls]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_survives_a_round_trip_and_extends_the_prompt(template, name):
    first = prompt_for(template, name, ASKED)
    assert first.format.calls == CALL_FORMATS[TEMPLATES[name]]
    assert "It puts." in first.text and "Be brief." in first.text
    second = prompt_for(template, name, ASKED + exchange(json.dumps(ARGUMENTS))).text
    # A template may end its prompt with an opening that it does not write in a history.
    opening = first.text.partition("Put it.")[2]
    kept = first.text.removesuffix(
        opening[opening.rfind("<think>") :] if "<think>" in opening else ""
    )
    kept = kept.removesuffix("<|channel>thought\n<channel|>")
    assert second.startswith(kept) and "Done." in second
    written = second.removeprefix(kept).partition("<|call|>")[0]
    assert calls_in(written, first.format) == [("put-it", ARGUMENTS)]


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_awkward_history_is_all_in_the_prompt(template, name):
    history = [{"role": "developer", "content": "@early"}, *ASKED]
    history += exchange('{"note": "@first"}', '{"note": "@cut')
    history[3] |= {"reasoning": "Hmm.", "content": "Well."}
    history += [{"role": "assistant", "content": "@said"}, {"role": "system", "content": "@late"}]
    history += [{"role": "user", "content": "@again"}, {"role": "user", "content": "@more"}]
    text = prompt_for(template, name, history).text
    places = [
        text.index(x) for x in ("@early", "@first", "@cut", "@said", "@late", "@again", "@more")
    ]
    assert places == sorted(places) and text.count("Done.") == 2


def test_an_effort_of_none_turns_thinking_off(template):
    texts = [
        prompt_for(template, "qwen3", ASKED, **effort_variables(x)).text for x in ("none", "low")
    ]
    assert [text.endswith("</think>\n\n") for text in texts] == [True, False]


def grammar_of(name, schema=SCHEMA, required=True, parallel=False):
    functions = functions_for({"put-it": schema}, {"put-it"}, required, parallel)
    return write_grammar(
        Constraint(functions=functions, format=ReplyFormat(calls=CALL_FORMATS[name]))
    )


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_whatever_a_grammar_allows_parses_to_valid_arguments(name):
    form, answers = ReplyFormat(calls=CALL_FORMATS[name]), []
    lazy = grammar_of(name, required=False, parallel=True)
    # A random walk would never leave the free text of Harmony's analysis.
    thoughts = r'\("(analysis|<\|content_thinking\|>)".*?\)\? '
    grammar = Grammar(re.sub(thoughts, "", grammar_of(name, parallel=True).lark))
    for answer in random_answers(grammar, 25):
        for function, arguments in calls_in(answer, form):
            jsonschema.validate(arguments, SCHEMA)
            assert function == "put-it"
            answers.append(arguments)
        count = answer.count("put-it") // (2 if name == "Inkling" else 1)
        assert len(calls_in(answer, form)) == count and accepts(lazy, answer)
        assert not accepts(lazy, answer.replace("mode", "made"))
    assert len({tuple(arguments) for arguments in answers}) > 2
    words = {"Harmony": "<|channel|>final<|message|>Hi"}
    words["Inkling"] = "<|content_text|>Hi<|end_message|>"
    assert accepts(lazy, words.get(name, "Hi {} <b>"))


def test_words_may_follow_a_strict_call():
    call = '<tool_call>\n{"name": "put-it", "arguments": {"mode": "1", "spots": []}}\n</tool_call>'
    lazy = grammar_of("Hermes", required=False, parallel=True)
    assert accepts(lazy, f"So\n{call}\n\nAnd {call}\n\nDone.")
    assert not accepts(lazy, f"{call} and " + call.replace('"1"', "1"))


def test_what_a_form_of_call_cannot_enforce_is_named():
    with pytest.raises(ValueError, match=r'"minProperties" at # in the schema of .put-it.'):
        grammar_of("XML", SCHEMA | {"minProperties": 3})


def undated(name):
    """A template that prints one date on any day, so that a random model samples the same."""
    day, call = date(2026, 12, 30), r"""strftime_now\(["'](.*?)["']\)"""
    return re.sub(call, lambda match: repr(day.strftime(match[1])), source_of(name))


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """A random model whose tags are special tokens, as in the families' own tokenizers."""
    folder = write_model(
        tmp_path_factory.mktemp("tags"), vocab_size=352, max_position_embeddings=8192
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    forms = [ReplyFormat(tags, calls) for tags in THINKING for calls in CALL_FORMATS.values()]
    tokenizer.add_special_tokens(sorted({tag for form in forms for tag in form.tags(True)}))
    tokenizer.save(str(folder / "tokenizer.json"))
    with LLM(folder) as llm:
        yield llm, tokenizer


@pytest.mark.parametrize("choice", ["required", "auto"])
@pytest.mark.parametrize("name", {name: own for own, name in TEMPLATES.items()}.values())
def test_a_random_model_is_held_to_its_format(tagged, name, choice):
    """Under auto, a bias makes it begin a call, and `strict` does the rest."""
    (llm, tokenizer), form = tagged, CALL_FORMATS[TEMPLATES[name]]
    if choice == "auto" and not form.start:
        pytest.skip("no one token begins a call")
    ending = [
        "</think>",
        "<channel|>",
        "[/THINK]",
        "<|end|>",
        "<|end_message|>",
        form.start or HERMES.start,
    ]
    bias = {tokenizer.token_to_id(tag): 100 for tag in ending}
    tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    params = greedy(400, temperature=1, seed=0, n=3, ignore_eos=False, logit_bias=bias)
    options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    [output] = llm.chat(ASKED, params, chat_template=undated(name), use_tqdm=False, **options)
    for own in output.outputs:
        [call] = own.message["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
        assert own.finish_reason == "stop" and not own.message["content"]
    assert len({own.message["tool_calls"][0]["id"] for own in output.outputs}) == 3


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "mistral_medium_3_5"])
def test_a_structured_answer_follows_each_kind_of_reasoning(tagged, name):
    llm, tokenizer = tagged
    ends = ["<|channel>", "<channel|>", "[THINK]", "[/THINK]", "<|end|>"]
    form = StructuredOutputsParams(choice=["up", "down"])
    bias = {tokenizer.token_to_id(tag): 4 for tag in ends}
    params = greedy(900, temperature=1, seed=0, n=8, structured_outputs=form, logit_bias=bias)
    [output] = llm.chat(
        ASKED, params, chat_template=undated(name), tool_choice="none", use_tqdm=False
    )
    assert {own.message["content"] for own in output.outputs} <= {"up", "down"}
    assert any("reasoning" in own.message for own in output.outputs)


def text_for(template, name, messages, tools=TOOLS, **variables):
    turn = ChatTurn(
        messages=messages, tools=tools, template=source_of(name), template_variables=variables
    )
    return prepare_prompt(turn, template).text


def all_of(*patterns):
    paths = (path for pattern in patterns for path in REAL.glob(f"{pattern}.jinja"))
    return sorted(path.stem for path in paths if "training" not in path.stem)


@pytest.mark.parametrize("name", all_of("gemma4*"))
def test_gemma_gets_its_turn_after_it_has_both_spoken_and_called(template, name):
    history = ASKED + exchange("{}")
    history[2]["content"] = "Let me look."
    text = text_for(template, name, history)
    assert text.rfind("<|turn>model\n") > text.rfind("<turn|>") and "Let me look." in text


@pytest.mark.parametrize(
    ("name", "asked", "shown"),
    [
        *(("qwen3_8", x, "xhigh") for x in ("high", "max")),
        ("qwen3_8_v2", "minimal", "low"),
        *(("gptoss", x, y) for x, y in (("none", "low"), ("xhigh", "high"), ("medium", "medium"))),
        ("mistral_medium_3_5", "low", "high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(template, name, asked, shown):
    variables = {"tools": TOOLS, "add_generation_prompt": True, **effort_variables(asked)}
    expected = template.fill(source_of(name), ASKED, variables | {"reasoning_effort": shown})
    assert text_for(template, name, ASKED, **effort_variables(asked)) == expected


AWKWARD_FUNCTIONS = [
    {},
    {"description": None, "parameters": None},
    {"parameters": {"type": "object"}},
    {"parameters": {"properties": {"n": {"type": "integer", "enum": [1, 2], "default": 1}}}},
    {"parameters": {"properties": {"n": {"type": ["integer", "null"]}, "any": True}}},
    {"parameters": {"anyOf": [{"properties": {"n": {"type": "array"}}}]}},
]


@pytest.mark.parametrize(
    "name", sorted({*TEMPLATES, *all_of("*hermes*", "qwen3_coder*", "qwen3_8")})
)
def test_any_valid_tool_and_any_old_arguments_reach_the_prompt(template, name):
    for function in AWKWARD_FUNCTIONS:
        tools = [{"type": "function", "function": {"name": "zap_rows"} | function}]
        assert "zap_rows" in text_for(template, name, ASKED, tools)
    for arguments in ('"{}"', "null", "[7]", "7", '"seven"'):
        assert "Done." in text_for(template, name, ASKED + exchange(arguments))


@pytest.mark.parametrize("name", sorted({*TEMPLATES, *all_of("mistral*")}))
def test_histories_that_do_not_alternate(template, name):
    greeted = [ASKED[0], {"role": "assistant", "content": "@hello"}, ASKED[1]]
    text = text_for(
        template, name, [*greeted, *exchange("{}"), {"role": "user", "content": "@more"}]
    )
    places = [text.index(x) for x in ("@hello", "Put it.", "Done.", "@more")]
    assert places == sorted(places)
