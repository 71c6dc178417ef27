"""Renders real chat templates here and in transformers, and counts those that agree.

Give it folders of .jinja files, such as `chat_templates` in trl's package and `models/templates`
in llama.cpp's tree.
"""

import argparse
import copy
from collections import Counter
from pathlib import Path

from transformers import AutoTokenizer

from samebits.chat.public_tokenizer import PublicTokenizer
from samebits.chat.template import ChatTemplate
from samebits.checkpoints.files import Files
from samebits.text.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
WEATHER = {"name": "weather", "description": "Today's <weather>", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"name": "weather", "arguments": {"city": "東京"}}
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Is it cold in 東京? "}
REPLY = {"role": "assistant", "content": "It is "}
CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "abcdefghi", "type": "function", "function": CALL}],
}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "name": "weather", "content": "3 degrees"}
# Messages, tools and variables.
CASES = {
    "one turn": ([USER], None, {}),
    "three turns": ([SYSTEM, USER, REPLY, USER], None, {}),
    "no thinking": ([USER], None, {"enable_thinking": False}),
    "reasoning": ([USER, REPLY | {"reasoning_content": "Hmm."}, USER], None, {}),
    "continued": ([USER, REPLY], None, {"add_generation_prompt": False, "continue_final_message": True}),
    "tools": ([SYSTEM, USER], TOOLS, {}),
    "a call and its result": ([USER, CALLING, RESULT], TOOLS, {}),
}  # fmt: skip


def attempt(render, *arguments, **options):
    try:
        return render(*copy.deepcopy(arguments), **options)
    except Exception:
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    files, theirs = Files(MODEL), AutoTokenizer.from_pretrained(MODEL)
    tokenizer = Tokenizer(files)
    for folder in parser.parse_args().folders:
        paths, counts = sorted(folder.glob("*.jinja")), Counter()
        for path in paths:
            theirs.chat_template = path.read_text()
            template = ChatTemplate(files, tokenizer)
            template.sources = {"default": theirs.chat_template}
            public = PublicTokenizer(tokenizer, template)
            for case, (messages, tools, variables) in CASES.items():
                options = {"add_generation_prompt": True, "tokenize": False} | variables
                expected = attempt(theirs.apply_chat_template, messages, tools, **options)
                if expected is None:
                    continue
                same = {
                    "apply_chat_template": attempt(public.apply_chat_template, messages, tools, **options) == expected,
                    "chat": attempt(template.render, messages, tools, variables) == expected,
                }  # fmt: skip
                counts.update((case, way) for way in ("all", *filter(same.get, same)))
                if not all(same.values()):
                    print(f"{path.name}, {case}: {same}")
        print(f"\n{folder}: {len(paths)} templates")
        print("| Case | transformers renders | `apply_chat_template` agrees | A chat agrees |")
        for case in CASES:
            row = (counts[case, way] for way in ("all", "apply_chat_template", "chat"))
            print(f"| {case} | {' | '.join(map(str, row))} |")


if __name__ == "__main__":
    main()
