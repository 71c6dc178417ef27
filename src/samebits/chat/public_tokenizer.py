"""What `LLM.get_tokenizer()` returns: the engine's tokenizer under transformers' names."""

from collections.abc import Mapping
from typing import Any

from ..text.tokenizer import Tokenizer
from ..util import checks
from .template import ChatTemplate

ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# transformers' keywords that are not implemented, each with the value that asks for nothing.
NEUTRAL = {
    "padding": False,
    "return_tensors": None,
    "return_attention_mask": True,
    "clean_up_tokenization_spaces": False,
    "return_assistant_tokens_mask": False,
    "sanitize_control_tokens": False,
    "tokenizer_kwargs": None,
}


class Encoded(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]

    @property
    def attention_mask(self) -> Any:
        return self["attention_mask"]


class PublicTokenizer:
    """A tokenizer with transformers' methods.

    Results are unpadded lists, and `eos_token`, `eos_token_id` and the like are attributes.
    """

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._library, self._template = tokenizer, tokenizer.library, template
        roles = dict.fromkeys(ROLES) | tokenizer.named
        for role, token in roles.items():
            setattr(self, role, token)
            setattr(self, f"{role}_id", self._library.token_to_id(token) if token else None)
        self.special_tokens_map = {role: token for role, token in roles.items() if token}
        special = [*self.special_tokens_map.values(), *tokenizer.unnamed]
        self.all_special_tokens = list(dict.fromkeys(special))
        self.all_special_ids = self.convert_tokens_to_ids(self.all_special_tokens)
        self.vocab_size = self._library.get_vocab_size(with_added_tokens=False)

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """The chat template.

        It is read-only, since `LLM.chat` would not follow a change: use the engine option.
        """
        sources = self._template.sources
        return dict(sources) if sources.keys() - {"default"} else sources.get("default")

    def __len__(self) -> int:
        return self._tokenizer.size

    def get_vocab(self) -> dict[str, int]:
        return self._tokenizer.vocabulary()

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        truncation: bool | None = None,
        max_length: int | None = None,
        **others: Any,
    ) -> list[int]:
        _refuse(others)
        if not truncation and (truncation is False or max_length is None):
            return self._tokenizer.encode(text, add_special_tokens)
        checks.flag("truncation", truncation or True)
        added = self._library.num_special_tokens_to_add(False) if add_special_tokens else 0
        room = checks.integer("max_length", max_length, added) - added
        encoding = self._library.encode(checks.text("the text", text), add_special_tokens=False)
        encoding.truncate(room, direction=self._tokenizer.config.get("truncation_side", "right"))
        return self._library.post_process(encoding, add_special_tokens=add_special_tokens).ids

    def __call__(self, text: str | list[str], **options: Any) -> Encoded:
        if isinstance(text, str):
            ids = self.encode(text, **options)
            return Encoded(input_ids=ids, attention_mask=[1] * len(ids))
        rows = [self.encode(one, **options) for one in checks.items("the text", text)]
        return Encoded(input_ids=rows, attention_mask=[[1] * len(row) for row in rows])

    def tokenize(self, text: str, *, add_special_tokens: bool = False) -> list[str]:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens=add_special_tokens))

    def decode(self, token_ids: Any, skip_special_tokens: bool = False, **others: Any) -> Any:
        """The text of an id or of a list of them; a list of texts for a list of lists."""
        _refuse(others)
        ids = _to_python(token_ids)
        ids = list(ids) if checks.is_list_like(ids) else [ids]
        if ids and isinstance(ids[0], list | tuple):
            return self.batch_decode(ids, skip_special_tokens)
        return self._library.decode(checks.token_ids("token_ids", ids), skip_special_tokens)

    def batch_decode(
        self, sequences: Any, skip_special_tokens: bool = False, **others: Any
    ) -> list[str]:
        rows = checks.items("sequences", _to_python(sequences))
        if rows and not checks.is_list_like(rows[0]):
            rows = [rows]
        return [self.decode(row, skip_special_tokens, **others) for row in rows]

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        if not checks.is_list_like(ids := _to_python(ids)):
            return self.convert_ids_to_tokens([ids])[0]
        skipped = self.all_special_ids if skip_special_tokens else ()
        kept = (token for token in checks.token_ids("ids", ids) if token not in skipped)
        return list(map(self._library.id_to_token, kept))

    def convert_tokens_to_ids(self, tokens: str | list[str]) -> Any:
        """The id of a token, or of each in a list.

        An unknown token gets `unk_token_id`, which may be None.
        """
        if not isinstance(tokens, str):
            return list(map(self.convert_tokens_to_ids, checks.items("tokens", tokens)))
        found = self._library.token_to_id(tokens)
        return vars(self)["unk_token_id"] if found is None else found

    def apply_chat_template(
        self,
        conversation: Any,
        tools: list[Mapping[str, Any]] | None = None,
        documents: list[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        *,
        return_dict: bool = True,
        truncation: bool = False,
        max_length: int | None = None,
        **variables: Any,
    ) -> Any:
        """Render one conversation or several. Other keywords become the template's variables."""
        _refuse({name: variables.pop(name) for name in NEUTRAL if name in variables})
        for tool in checks.items("tools", tools or []):
            if not isinstance(tool, Mapping):
                checks.refuse("each tool", "a dict", tool)
        if chat_template is None:
            chat_template = self._template.source(tools is not None)
        source = self._template.sources.get(chat_template, chat_template)
        variables |= {
            "tools": tools,
            "documents": documents,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": checks.flag("continue_final_message", continue_final_message),
        }
        chats = checks.items("conversation", conversation)
        text: str | list[str]
        if chats and isinstance(chats[0], list | tuple):
            text = [self._template.fill(source, chat, variables) for chat in chats]
        else:
            text = self._template.fill(source, chats, variables)
        if not tokenize:
            return text
        encoded = self(text, add_special_tokens=False, truncation=truncation, max_length=max_length)
        return encoded if return_dict else encoded.input_ids


def _to_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _refuse(keywords: dict[str, Any]) -> None:
    asked = [k for k, x in keywords.items() if k not in NEUTRAL or x not in (None, NEUTRAL[k])]
    if asked:
        raise ValueError(
            f"this tokenizer does not implement {', '.join(asked)}; AutoTokenizer does"
        )
