"""A model that recites tool calls, and its tools in each API's form."""

from .checkpoints import edit_json, write_parrot

# The last message picks the script.
TEMPLATE = """{% if tools %}<tool_call>{{ tools | tojson }}{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}
{%- for x in m.tool_calls %}{{ x.id }}{{ x.function | tojson }}{% endfor %}{{ m.tool_call_id }}
{%- if not loop.last %}<|im_end|>{% endif %}{% endfor %}
{{- "@done" if messages[-1].role == "tool" }}"""
CALLS = '<tool_call>\n{"name": "look", "arguments": {"city"', ': "Oslo"}}\n</tool_call>'
SCRIPTS = [
    ["@call", 3, "Hmm", 4, "On it.", *CALLS],
    ["@done", "It is", " cold."],
    ["@patch", '<tool_call>{"name": "patch", "arguments": {"input": "a\\nb"}}</tool_call>'],
    ["@nested", '<tool_call>{"name": "maps__look", "arguments": {}}</tool_call>'],
]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
LOOK = {"name": "look", "description": "Looks.", "parameters": CITY}
CHAT_TOOLS, FLAT_TOOLS = [{"type": "function", "function": LOOK}], [{"type": "function"} | LOOK]
THEIR_TOOLS = [{"name": "look", "description": "Looks.", "input_schema": CITY}]
IDS = {"return_token_ids": True, "seed": 5}
KEY = "made-up"


def user(content):
    return [{"role": "user", "content": content}]


def write_agent(folder):
    write_parrot(folder, SCRIPTS)
    edit_json(folder / "generation_config.json", do_sample=False)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
