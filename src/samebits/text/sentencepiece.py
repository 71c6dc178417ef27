"""A tokenizer from a lone SentencePiece `tokenizer.model`, as Llama, Mistral and Gemma have it."""

import logging
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers, processors

from ..checkpoints.files import SmallFiles
from ..checkpoints.gguf.tokenizer import (
    CONTROL,
    NORMAL,
    SPACE,
    UNKNOWN,
    USER_DEFINED,
    merges_by_score,
)

log = logging.getLogger(__name__)

FILE = "tokenizer.model"


def read_sentencepiece(files: SmallFiles, config: dict[str, Any]) -> Any:
    """The tokenizer, or None if the file is of a kind that is not implemented."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        model = ModelProto.FromString(files.fetch(FILE)[0].read_bytes())
    except DecodeError:  # Llama 3 gave that name to a tiktoken file
        model = ModelProto()
    training, spaces = model.trainer_spec, model.normalizer_spec
    normalises = spaces.precompiled_charsmap or spaces.remove_extra_whitespaces
    if training.model_type != training.BPE or normalises or training.treat_whitespace_as_suffix:
        log.warning(
            "In %s, %s is not used: it is not SentencePiece's BPE of plain text", files.name, FILE
        )
        return None

    # A checkpoint may give a spare piece another text.
    listed = config.get("added_tokens_decoder", {})
    texts = [listed.get(str(i), {}).get("content", x.piece) for i, x in enumerate(model.pieces)]
    ids = {text: i for i, text in enumerate(texts)}
    scores = {x.piece: x.score for x in model.pieces if x.type == NORMAL and x.piece in ids}
    merges = [(left, right) for left, right in merges_by_score(scores, ids)]
    fallback = {
        "unk_token": texts[training.unk_id],
        "fuse_unk": True,
        "byte_fallback": training.byte_fallback,
    }
    library = tokenizers.Tokenizer(models.BPE(ids, merges, **fallback))
    library.add_tokens(
        [
            AddedToken(text, normalized=False, special=piece.type != USER_DEFINED)
            for text, piece in zip(texts, model.pieces, strict=True)
            if piece.type in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )

    adds_space = spaces.add_dummy_prefix and config.get("add_prefix_space") is not False
    scheme = ("always" if config.get("legacy") else "first") if adds_space else "never"
    library.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    steps: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    library.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * adds_space)
    library.post_processor = _framing(texts, training, config)
    return library


def _framing(texts: list[str], training: Any, config: dict[str, Any]) -> Any:
    before = (
        [texts[training.bos_id]]
        if config.get("add_bos_token", True) and training.bos_id >= 0
        else []
    )
    after = [texts[training.eos_id]] if config.get("add_eos_token") and training.eos_id >= 0 else []
    single, special = [*before, "$A", *after], [(x, texts.index(x)) for x in before + after]
    return processors.TemplateProcessing(single, [*single, *before, "$B", *after], special)
