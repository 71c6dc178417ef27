"""Renders conversations with a checkpoint's own template, in a sandbox."""

import contextlib
import copy
import functools
import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Scope
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..checkpoints.files import SmallFiles
from ..text.tokenizer import Tokenizer
from ..util import checks
from ..util.files import read_text
from .capabilities import TemplateCapabilities
from .content import ImageParts
from .formats import HERMES, THINK, THINKING, ReplyFormat, Thinking, call_format_of
from .history import adapt, normalise, plain_message
from .tools import simpler_forms

CUT = "SAMEBITS_CONTINUES_HERE"
MAX_CACHED_TEMPLATES = 32
# Qwen 4 renders chats in its own code, and ships the second for other engines.
DEFAULT_TEMPLATES = ("chat_template.jinja", "tokenizer-compat/chat_template.jinja")
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


class ChatTemplate:
    def __init__(
        self,
        files: SmallFiles,
        tokenizer: Tokenizer,
        override: str | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`defaults` are the variables of a turn that does not set them."""
        self.defaults = dict(defaults or {})
        self._name, self._tokens = files.name, tokenizer.named
        if override is not None and not override.strip():
            raise ValueError("--chat-template is empty")
        self.sources = {"default": override} if override else _find(files, tokenizer.config)
        self.now: datetime | None = None  # a time that stands in for the clock
        self._capabilities: dict[tuple[Any, ...], TemplateCapabilities] = {}
        self._forbidden_tokens: list[str] = []
        if tokenizer.config.get("sanitize_control_tokens"):
            added = tokenizer.library.get_added_tokens_decoder().values()
            self._forbidden_tokens = [token.content for token in added]
        if override:  # so that its mistakes show at the start, and not in the first chat
            _compile(override)

    def replaced_by(self, source: str) -> "ChatTemplate":
        """Another template for the same tokenizer."""
        other = copy.copy(self)
        other.sources = {"default": checks.text("chat_template", source)}
        other._capabilities = {}  # or every request's template would be kept
        return other

    def at(self, time: datetime) -> "ChatTemplate":
        """The same template, with its clock stopped at that time."""
        other = copy.copy(self)
        other.now = time
        return other

    @property
    def present(self) -> bool:
        return "default" in self.sources

    @property
    def reads_clock(self) -> bool:
        return any("strftime_now" in source for source in self.sources.values())

    @property
    def thinking(self) -> Thinking | None:
        """The template's reasoning tags, or None if it has none."""
        known = (tags for tags in THINKING for x in self.sources.values() if tags.start in x)
        return next(known, None)

    @property
    def reply_format(self) -> ReplyFormat:
        """The format of replies, as far as the template's source shows it."""
        return ReplyFormat(self.thinking or THINK, call_format_of(*self.sources.values()) or HERMES)

    def capabilities(self, tools: bool, variables: Mapping[str, Any]) -> TemplateCapabilities:
        """What the template can render.

        A template with two forms of call is probed in the form that `variables` choose.
        """
        source, chosen = self.source(tools), variables.get("tool_call_format")
        format_choice = {"tool_call_format": chosen} if chosen in ("json", "xml") else {}

        def render(messages: list[dict[str, Any]], given: Mapping[str, Any]) -> str:
            return self.fill(
                source, messages, {"add_generation_prompt": False, **given, **format_choice}
            )

        return self._capabilities.setdefault(
            (source, *format_choice.values()), TemplateCapabilities(source, render)
        )

    def source(self, tools: bool = False) -> str:
        if tools and self.sources.get("tool_use"):
            return self.sources["tool_use"]
        if not self.present:
            raise ValueError(f"{self._name} has no chat template, so it can only complete prompts")
        return self.sources["default"]

    def render(
        self,
        messages: Any,
        tools: Any = None,
        variables: Any = None,
        images: ImageParts | None = None,
    ) -> str:
        source = self.source(bool(tools))
        messages = checks.items("a conversation", messages)
        conversation = [normalise(message, source, images) for message in messages]
        if not conversation:
            raise ValueError("the conversation has no messages")
        if not isinstance(variables, Mapping | None):
            checks.refuse("chat_template_kwargs", "a dict", variables)
        tools = checks.items("tools", tools or [])
        self._refuse_control_tokens([list(map(plain_message, messages)), tools])
        capabilities = self.capabilities(bool(tools), variables or {})
        conversation = adapt(conversation, tools, capabilities)
        if images:
            always = not self._takes_strings(source)
            for message in conversation:
                message["content"] = images.as_parts(message["content"], always)
        variables = {"add_generation_prompt": True, **(variables or {})}
        if "reasoning_effort" in variables:
            variables["reasoning_effort"] = capabilities.nearest_effort(
                variables["reasoning_effort"]
            )
        text = self._fill_with_tools(source, conversation, tools, variables)
        if variables["add_generation_prompt"] and (form := call_format_of(source)):
            end, start = form.between_turns or ("", "")
            return text + start if text.endswith(end) else text
        return text

    def _refuse_control_tokens(self, given: Any) -> None:
        """Refuse a message that spells a control token, if the tokenizer sets
        `sanitize_control_tokens`.
        """
        if not self._forbidden_tokens:
            return
        text = json.dumps(given, ensure_ascii=False, default=lambda _: None)
        if token := next((x for x in self._forbidden_tokens if x in text), None):
            raise ValueError(
                f"the conversation holds the control token {token!r}, and this tokenizer sets "
                "sanitize_control_tokens; remove the token, or send token ids"
            )

    def _fill_with_tools(
        self, source: str, messages: Any, tools: list[Any], variables: Mapping[str, Any]
    ) -> str:
        """Render with tools. If the template fails on them, try them in ever simpler forms."""
        try:
            return self.fill(source, messages, {**variables, "tools": tools or None})
        except ValueError:
            for simpler in simpler_forms(tools):
                with contextlib.suppress(ValueError):
                    return self.fill(source, messages, {**variables, "tools": simpler})
            raise

    def fill(self, source: str, messages: Any, variables: Mapping[str, Any]) -> str:
        """Renders as transformers does, with none of the adjustments that API messages need."""
        conversation = list(map(plain_message, checks.items("a conversation", messages)))
        if not conversation:
            raise ValueError("the conversation has no messages")
        context = {**self._tokens, "documents": None, **variables, "messages": conversation}
        if not context.pop("continue_final_message", False):
            return self._run(source, context)
        if context.get("add_generation_prompt"):
            raise ValueError("continue_final_message needs add_generation_prompt to be false")
        if isinstance(last := conversation[-1].get("content"), list):
            conversation[-1]["content"] = [*last, {"type": "text", "text": f"{CUT} "}]
        else:
            conversation[-1]["content"] = f"{checks.text('the content to continue', last)}{CUT} "
        text, found, rest = self._run(source, context).rpartition(CUT)
        if not found:
            raise ValueError("the chat template drops the final message, so it cannot be continued")
        return text if rest.startswith(" ") else text.rstrip()  # as the template trims messages

    def _takes_strings(self, source: str) -> bool:
        """Whether the template renders a string content.

        A template written only for parts drops it.
        """
        try:
            return CUT in self.fill(source, [{"role": "user", "content": CUT}], {})
        except ValueError:
            return False

    def _run(self, source: str, context: dict[str, Any]) -> str:
        template, now = _compile(source), self.now or datetime.now()
        try:
            return template.render({"strftime_now": lambda form: now.strftime(form)} | context)
        except Exception as error:  # a template is a program, and may fail as programs do
            raise ValueError(f"the chat template failed: {error}") from None


@functools.lru_cache(MAX_CACHED_TEMPLATES)
def _compile(source: str) -> jinja2.Template:
    try:
        return _environment().from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(
            f"the chat template failed to parse, line {error.lineno}: {error}"
        ) from None


def _find(files: SmallFiles, config: dict[str, Any]) -> dict[str, str]:
    """The templates by name. As in transformers, any Jinja file displaces all those in JSON."""
    names = dict(zip(["default"], filter(files.has, DEFAULT_TEMPLATES), strict=False))
    others = (x for x in files.ending_in(".jinja") if x.startswith("additional_chat_templates/"))
    names |= {Path(name).stem: name for name in others}
    if names and files.has(TOOL_TEMPLATE):  # a Hub may serve files without listing them
        names["tool_use"] = TOOL_TEMPLATE
    paths = dict(zip(names, files.fetch(*names.values()), strict=True)) if names else {}
    sources = {name: read_text(path) for name, path in paths.items()}
    if empty := [paths[name] for name, source in sources.items() if not source.strip()]:
        raise ValueError(f"{empty[0]} is empty")
    found = sources or config.get("chat_template")
    found = found or files.json("chat_template.json").get("chat_template") or {}
    try:
        named = {x["name"]: x["template"] for x in found} if isinstance(found, list) else found
        named = {"default": named} if isinstance(named, str) else dict(named)
    except (TypeError, KeyError):
        checks.refuse("chat_template", "a string or a list of named templates", found)
    return {name: checks.text(f"the chat template {name}", x) for name, x in named.items()}


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _environment() -> ImmutableSandboxedEnvironment:
    def fail(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = to_json  # Jinja's own escapes HTML and sorts keys
    environment.globals["raise_exception"] = fail
    return environment
