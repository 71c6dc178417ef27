"""The keywords of vLLM's `SamplingParams`, `PoolingParams` and the methods of `LLM`."""

from dataclasses import replace

from .engine import rename_activation
from .table import VALUE, KeywordTable, each

SAMPLING = KeywordTable(
    noun="sampling parameter",
    ignored=each(
        VALUE,
        """detokenize spaces_between_special_tokens flat_logprobs skip_clone stream_interval
        skip_reading_prefix_cache output_text_buffer_length routed_experts_prompt_start""",
    ),
    neutral=each(
        ([], {}),
        """logits_processors guided_decoding extra_args prompt_logprob_token_ids
        prompt_logprob_start repetition_detection trace_decode_token_ids""",
    )
    | each((False,), "watermarking use_beam_search early_stopping")
    | each((1,), "best_of length_penalty"),
    advice={
        "guided_decoding": "use structured_outputs",
        "logits_processors": "use logit_bias, allowed_token_ids or structured_outputs",
        "best_of": "ask for n choices with logprobs, and compare their cumulative_logprob",
    },
)

POOLING = KeywordTable(
    noun="pooling parameter",
    ignored=each(VALUE, "skip_reading_prefix_cache requires_token_ids output_kind"),
    neutral=each(([], {}), "step_tag_id returned_token_ids extra_kwargs"),
    translate=rename_activation,
)

STRUCTURE = KeywordTable(
    noun="structured_outputs key",
    ignored=each(VALUE, "disable_fallback"),
    neutral=each((False,), "disable_any_whitespace disable_additional_properties")
    | each((None,), "whitespace_pattern structural_tag"),
)

GENERATE = KeywordTable(
    noun="keyword",
    neutral=each(
        ([], {}),
        """tokenization_kwargs guided_options_request prompt_token_ids
        mm_processor_kwargs""",
    ),
    advice={
        "guided_options_request": SAMPLING.advice["guided_decoding"],
        "tokenization_kwargs": "tokenise first, and give a TokensPrompt",
        "prompt_token_ids": "give a TokensPrompt",
        "mm_processor_kwargs": "give them to LLM()",
    },
)

ASYNC_REQUEST = replace(
    GENERATE, ignored=each(VALUE, "trace_headers prompt_text data_parallel_rank")
)

ASYNC_START = KeywordTable(
    noun="keyword",
    ignored=each(VALUE, "start_engine_loop usage_context"),
    neutral=each(([],), "stat_loggers"),
)

CHAT = replace(
    GENERATE,
    neutral={**GENERATE.neutral, "chat_template_content_format": ("auto", "string", "openai")},
)

POOL = replace(
    GENERATE, advice={**GENERATE.advice, "tokenization_kwargs": "use truncate_prompt_tokens"}
)
