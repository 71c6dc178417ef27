"""Assembles a tokenizer from the files that transformers spreads it over."""

import logging
from typing import Any, cast

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from ..checkpoints.files import SmallFiles
from . import sentencepiece, tiktoken

log = logging.getLogger(__name__)

END = "<|endoftext|>"
# What transformers' tokenizer classes assume where tokenizer_config.json is silent.
DEFAULTS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": {"eos_token": END, "unk_token": END, "pad_token": END},
    "GPT2Tokenizer": {"bos_token": END, "eos_token": END, "unk_token": END},
}
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def read_config(files: SmallFiles) -> dict[str, Any]:
    """The merged tokenizer config.

    In the older layout, which has no added_tokens_decoder, special_tokens_map.json wins.
    """
    older = files.json("special_tokens_map.json")
    config = older | files.json("tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= {name: x for name, x in older.items() if content(x) != content(config[name])}
    return config


def special_tokens(library: Any, config: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The special tokens that have a role, such as eos_token, and those that have none.

    Each is a string or an entry.
    """
    extra = config.get("extra_special_tokens")
    assumed = DEFAULTS.get(_class_of(config), {})
    roles = {name: x for name, x in assumed.items() if library.token_to_id(x) is not None}
    roles |= {name: x for name, x in config.items() if name.endswith("_token")}
    if isinstance(extra, dict):
        roles, extra = roles | extra, None
    named = {name: x for name, x in roles.items() if isinstance(content(x), str)}
    return named, list(extra or config.get("additional_special_tokens") or [])


def assemble(files: SmallFiles, config: dict[str, Any]) -> tuple[Any, str]:
    """The tokenizer, and its JSON source, which is empty if the files hold no tokenizer."""
    source, library = "", cast(Any, None)
    try:
        if files.has("tokenizer.json"):
            where = "tokenizer.json"
            source = files.text(where)
            library = tokenizers.Tokenizer.from_str(source)
        elif files.has("merges.txt") and _class_of(config) in ("Qwen2Tokenizer", "GPT2Tokenizer"):
            where = "vocab.json with merges.txt"
            library = _from_merges(files, config)
        elif files.has("vocab.txt"):
            where = "vocab.txt"
            library = _from_word_pieces(files, config)
        elif files.has(where := sentencepiece.FILE):
            library = sentencepiece.read_sentencepiece(files, config)
        elif files.has(where := tiktoken.FILE) and _class_of(config) == "TikTokenTokenizer":
            library = tiktoken.read_tiktoken(files, config)
        if library is None:
            return tokenizers.Tokenizer(models.BPE()), ""
        # Some files carry these from training, and they would silently change a prompt.
        library.no_truncation()
        library.no_padding()
        where = "tokenizer_config.json with added_tokens.json"
        changed = _add_tokens(library, files, config)
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"in {files.name}, {where} is not a valid tokenizer: {error}") from None
    library.encode_special_tokens = bool(config.get("split_special_tokens"))
    return library, library.to_str() if changed or not source else source


def content(token: Any) -> Any:
    if isinstance(token, list):
        return list(map(content, token))
    return token.get("content") if isinstance(token, dict) else token


def _class_of(config: dict[str, Any]) -> str:
    return str(config.get("tokenizer_class")).removesuffix("Fast")


def _from_merges(files: SmallFiles, config: dict[str, Any]) -> Any:
    paths = files.fetch("vocab.json", "merges.txt")
    library = tokenizers.Tokenizer(models.BPE.from_file(*map(str, paths)))
    is_qwen, space = _class_of(config) == "Qwen2Tokenizer", bool(config.get("add_prefix_space"))
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=space, use_regex=not is_qwen)]
    if is_qwen:
        library.normalizer = normalizers.NFC()
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(QWEN_WORDS), "isolated"))
    library.pre_tokenizer, library.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if config.get("add_bos_token") or config.get("add_eos_token"):
        raise ValueError("add_bos_token and add_eos_token need a tokenizer.json")
    return library


def _from_word_pieces(files: SmallFiles, config: dict[str, Any]) -> Any:
    pieces = files.text("vocab.txt").removesuffix("\n").split("\n")
    bert = tokenizers.BertWordPieceTokenizer(
        {piece: index for index, piece in enumerate(pieces)},
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    return tokenizers.Tokenizer.from_str(bert.to_str())


def _add_tokens(library: Any, files: SmallFiles, config: dict[str, Any]) -> bool:
    """Add the tokens that tokenizer.json lacks and other files list.

    Returns whether there were any.
    """
    named, unnamed = special_tokens(library, config)
    special = [*named.values(), *unnamed]
    held = library.get_added_tokens_decoder()
    if "added_tokens_decoder" in config:
        listed = {int(i): _entry(x) for i, x in config["added_tokens_decoder"].items()}
    else:
        older = files.json("added_tokens.json").items()
        listed = {i: AddedToken(x, special=x in content(special)) for x, i in older} | held
    known = set(map(repr, held.values()))
    new = [token for _, token in sorted(listed.items()) if repr(token) not in known]
    for token in new:
        token.special |= token.content in content(list(named.values()))
    contents = {token.content for token in (*held.values(), *new)}
    new += [_entry(x, special=True) for x in special if content(x) and content(x) not in contents]
    library.add_tokens(new)
    if moved := [x.content for i, x in listed.items() if library.token_to_id(x.content) != i]:
        log.warning("%r does not get the id that is listed for it, as in transformers", moved[0])
    return bool(new)


def _entry(token: Any, **flags: Any) -> Any:
    given = token if isinstance(token, dict) else {"content": token}
    return AddedToken(**{name: given[name] for name in FLAGS if name in given} | flags)
