"""The tokenizer.json and tokenizer_config.json that a GGUF file's vocabulary stands for."""

import base64
from collections.abc import Container, Iterator
from typing import Any, NamedTuple, TypeAlias

from ...util import checks
from .described import keys_under

Json: TypeAlias = dict[str, Any]

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
# llama.cpp ends an answer at these too, since a file lists only one of a model's end tokens.
END_TOKENS = [
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|content_model_end_sampling|>",
]
SPACE = "\u2581"
LONGEST_PIECE = 256

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BEFORE_A_WORD, BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{CONTRACTIONS}|{BEFORE_A_WORD}[{letters}]+|\p{{N}}{digits}|{others}|{BLANKS}"


def _by_case(digits: str, ending: str = "", without: str = "", after_signs: str = "/") -> str:
    upper, lower = (f"[{x}&&[^{without}]]" if without else x for x in (UPPER, LOWER))
    words = (f"{BEFORE_A_WORD}{x}{ending}" for x in (f"{upper}*{lower}+", f"{upper}+{lower}*"))
    signs = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*"
    return "|".join([*words, rf"\p{{N}}{digits}", signs, BLANKS])


O200K = _by_case("{1,3}", f"{CONTRACTIONS}?")
KIMI = r"\p{Han}+|" + _by_case("{1,3}", f"{CONTRACTIONS}?", r"\p{Han}", after_signs="")
DEEPSEEK_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + BLANKS
)


class Splitting(NamedTuple):
    """How byte-level BPE cuts a text into words."""

    pattern: str | None = None
    then_as_gpt2: bool = False
    keeps_whole_words: bool = False  # whether known words skip the merges; such models also add BOS
    composes: bool = False  # whether text is normalised to NFC
    first: tuple[str, ...] = ()  # patterns that cut the text before `pattern` does
    may_add_bos: bool = True


PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "roberta-bpe"), Splitting(then_as_gpt2=True)),
    **dict.fromkeys(("smollm", "refact"), Splitting(r"\p{N}", then_as_gpt2=True)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"),
        Splitting(_by_letters("{1,3}"), keeps_whole_words=True),
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Splitting(_by_letters("{1,3}"))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting(_by_letters(""), composes=True)),
    "qwen35": Splitting(_by_letters("", r"\p{L}\p{M}"), composes=True),
    "gpt-4o": Splitting(O200K),
    "minimax-m2": Splitting(O200K, composes=True),
    "inkling2": Splitting(O200K, keeps_whole_words=True, may_add_bos=False),
    "kimi-k2": Splitting(KIMI, keeps_whole_words=True, may_add_bos=False),
    **dict.fromkeys(
        ("glm4", "glm5"), Splitting(_by_letters("{1,3}"), keeps_whole_words=True, may_add_bos=False)
    ),
    **dict.fromkeys(
        ("deepseek-v3", "joyai-llm"),
        Splitting(DEEPSEEK_WORDS, first=(r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+")),
    ),
    **dict.fromkeys(("tekken", "pixtral"), Splitting(_by_case(""), keeps_whole_words=True)),
}


class GgufVocabulary:
    def __init__(self, name: str, metadata: dict[str, Any]) -> None:
        self._own = keys = keys_under(metadata, "tokenizer.ggml.", name)
        self._name, self._metadata, self._model = name, metadata, keys.get("model", "none")
        self._tokens = list(map(str, checks.items(f"the tokens in {name}", keys.get("tokens", []))))
        count = len(self._tokens)
        self._kinds = self._own.one_each("token_type", count, [NORMAL] * count)
        self.present = count > 0

    def config(self) -> Json:
        config: Json = {f"{role}_token": self._tokens[i] for role, i in self._roles().items()}
        prefix = "tokenizer.chat_template"
        config["chat_template"] = [
            {"name": key.removeprefix(prefix).removeprefix(".") or "default", "template": template}
            for key, template in self._metadata.items()
            if key == prefix or key.startswith(f"{prefix}.")
        ] or None
        return config

    def end_ids(self) -> list[int]:
        listed = [self._own.get(f"{role}_token_id") for role in ("eos", "eot", "eom")]
        added = {self._tokens[i]: i for i in self._added()}
        if "<|return|>" in added:  # in Harmony, this one only ends a message
            added.pop("<|end|>", None)
        found = {*listed, *(added.get(token) for token in END_TOKENS)}
        return sorted(token for token in found if token is not None)

    def tokenizer(self) -> Json:
        pre = str(self._own.get("pre", "default"))
        if self._model in ("llama", "gemma4"):
            parts, adds_bos = self._sentencepiece(), True
        elif self._model == "bert":
            parts, adds_bos = self._word_pieces(), True
        elif self._model == "t5":
            parts, adds_bos = self._unigram() | self._roberta_framing(), False
        elif self._model == "gpt2" and pre == "roberta-bpe":
            parts, adds_bos = self._byte_level(PRE_TOKENIZERS[pre]) | self._roberta_framing(), False
        elif self._model == "gpt2" and pre in PRE_TOKENIZERS:
            splitting = PRE_TOKENIZERS[pre]
            parts = self._byte_level(splitting)
            adds_bos = splitting.keeps_whole_words and splitting.may_add_bos
        else:
            raise ValueError(
                f"the tokenizer of {self._name} ({self._model}, with the pre-tokenizer {pre}) has "
                "not been checked here; name the original model in the option tokenizer"
            )
        usual = {"version": "1.0", "added_tokens": list(self._added_entries())}
        return usual | {"post_processor": self._framing(adds_bos)} | parts

    def _byte_level(self, splitting: Splitting) -> Json:
        return byte_level(splitting, self._ids(), self._listed_merges())

    def _sentencepiece(self) -> Json:
        ids = self._ids()
        normalizers: list[Json] = [
            {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
        ]
        decoders: list[Json] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._own.flag("add_space_prefix", self._model == "llama"):
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        merges = self._listed_merges() if self._model == "gemma4" else self._merges_by_score(ids)
        model = {"type": "BPE", "byte_fallback": True, "unk_token": self.config().get("unk_token")}
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": model | {"vocab": ids, "merges": merges},
        }

    def _unigram(self) -> Json:
        normalizers: list[Json] = []
        if table := self._own.get("precompiled_charsmap"):
            encoded = base64.b64encode(bytes(byte & 255 for byte in table)).decode()
            normalizers.append({"type": "Precompiled", "precompiled_charsmap": encoded})
        spaces = {"type": "Metaspace", "replacement": SPACE, "split": True}
        spaces["prepend_scheme"] = "always" if self._own.flag("add_space_prefix") else "never"
        steps = [{"type": "WhitespaceSplit"}] * self._own.flag("remove_extra_whitespaces")
        count = max(self._ids().values(), default=-1) + 1
        vocab = list(zip(self._tokens, self._own.one_each("scores", count), strict=False))
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, spaces]},
            "decoder": spaces,
            "model": {"type": "Unigram", "unk_id": self._roles().get("unk"), "vocab": vocab},
        }

    def _roberta_framing(self) -> Json:
        """RoBERTa's post-processor, which puts two separators between the texts of a pair."""
        ids = self._ids()
        sep, cls = (["</s>", ids.get("</s>")], ["<s>", ids.get("<s>")])
        flags = {"trim_offsets": False, "add_prefix_space": False}
        return {"post_processor": {"type": "RobertaProcessing", "sep": sep, "cls": cls} | flags}

    def _word_pieces(self) -> Json:
        """A WordPiece tokenizer.

        The file marks the pieces that begin a word, where WordPiece marks the others.
        """
        added, ids = set(self._added()), {}
        for token, i in self._ids().items():
            begins_word = token.startswith(SPACE) or i in added
            ids[token.removeprefix(SPACE) if begins_word else f"##{token}"] = i
        lower = self._own.flag("normalizer.lowercase", True)
        model = {"type": "WordPiece", "continuing_subword_prefix": "##", "unk_token": "[UNK]"}
        sep, cls = (["[SEP]", ids.get("[SEP]")], ["[CLS]", ids.get("[CLS]")])
        return {
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": True,
                "lowercase": lower,
                "strip_accents": self._own.flag("normalizer.strip_accents", lower),
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {"type": "BertProcessing", "sep": sep, "cls": cls},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
            "model": model | {"vocab": ids, "max_input_chars_per_word": 100},
        }

    def _framing(self, adds_bos: bool) -> Json | None:
        roles, wanted = self._roles(), {"bos": adds_bos, "eos": False}
        added = {
            x: roles[x]
            for x, usual in wanted.items()
            if x in roles and self._own.flag(f"add_{x}_token", usual)
        }
        if not added:
            return None

        def framed(text: str) -> list[Json]:
            pieces = (x for x in ("bos", text, "eos") if x == text or x in added)
            return [
                {"Sequence" if x == text else "SpecialToken": {"id": x, "type_id": 0}}
                for x in pieces
            ]

        tokens = {x: {"id": x, "ids": [i], "tokens": [self._tokens[i]]} for x, i in added.items()}
        templates = {"single": framed("A"), "pair": framed("A") + framed("B")}
        return {"type": "TemplateProcessing", "special_tokens": tokens} | templates

    def _ids(self) -> dict[str, int]:
        """Each token's id, without the padding at the end of the vocabulary."""
        used = (i for i, kind in enumerate(self._kinds) if kind != UNUSED)
        return {token: i for i, token in enumerate(self._tokens[: max(used, default=0) + 1])}

    def _roles(self) -> dict[str, int]:
        given = {role: self._own.get(f"{key}_token_id") for role, key in ROLES.items()}
        return {role: i for role, i in given.items() if i in range(len(self._tokens))}

    def _added(self) -> list[int]:
        return [i for i, kind in enumerate(self._kinds) if kind in (UNKNOWN, CONTROL, USER_DEFINED)]

    def _added_entries(self) -> Iterator[Json]:
        name = str(self._metadata.get("general.name")).lower()
        is_phi3 = self._model == "llama" and ("phi3" in name or "phi-3" in name)
        for i in self._added():
            token = self._tokens[i]
            flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
            # No key says so, but Phi-3's markers swallow the white space after them.
            flags["rstrip"] = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            yield {"id": i, "content": token, "special": self._kinds[i] != USER_DEFINED} | flags

    def _listed_merges(self) -> list[list[str]]:
        merges = map(str, checks.items(f"the merges in {self._name}", self._own.get("merges", [])))
        return [[x[:cut], x[cut + 1 :]] for x in merges if (cut := x.find(" ", 1)) > 0]

    def _merges_by_score(self, ids: dict[str, int]) -> list[list[str]]:
        scores = self._own.one_each("scores", len(self._tokens))
        return merges_by_score(
            {x: scores[i] for x, i in ids.items() if self._kinds[i] == NORMAL}, ids
        )


def byte_level(splitting: Splitting, ids: dict[str, int], merges: list[list[str]]) -> Json:
    """The parts of tokenizer.json for byte-level BPE."""
    in_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    split: Json = {"type": "Split", "behavior": "Isolated", "invert": False}
    steps = [split | {"pattern": {"Regex": x}} for x in (*splitting.first, splitting.pattern) if x]
    steps.append(in_bytes | {"use_regex": splitting.then_as_gpt2})
    model = {"type": "BPE", "ignore_merges": splitting.keeps_whole_words}
    return {
        "normalizer": {"type": "NFC"} if splitting.composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": in_bytes,
        "model": model | {"vocab": ids, "merges": merges},
    }


def merges_by_score(scores: dict[str, float], known: Container[str]) -> list[list[str]]:
    """BPE merges that follow the scores, since SentencePiece joins whichever neighbours make the
    best piece.
    """
    return [
        [piece[:cut], piece[cut:]]
        for piece in sorted(scores, key=lambda x: -scores[x])
        for cut in range(1, min(len(piece), LONGEST_PIECE))
        if piece[:cut] in known and piece[cut:] in known
    ]
