"""Hypothesis strategies for the property test: options, schedules, drafters and requests."""

from dataclasses import dataclass, replace

from hypothesis import strategies as st

from samebits import PoolingParams, SamplingParams, StructuredOutputsParams
from samebits.config import PoolerConfig

from ..driving import ids, random_tokens
from ..families import HAS_ENTRIES
from ..images import VISION, picture, seeing

STEMS = [random_tokens(300, seed) for seed in range(2)]
LOOPS = {"nanbeige": 2, "ouro": 4, "huginn": 6}
PICTURES = [picture(40, 16), picture(40, 16, seed=1), picture(9, 30)]
FORMS = [{"regex": "(ab|[c-e]){3,}!"}, {"choice": ["aaaa", "abab"]}, {"json_object": True}]


@dataclass(frozen=True, kw_only=True)
class Scale:
    """What examples are drawn from."""

    families: tuple = ("ouro", "llama", "qwen3", "nanbeige", "ouro", "huginn")
    device: str = "cpu"
    quantizations: tuple = (None, None, "int8", "int4")
    longest: int = 64
    stems: tuple = (0, 9, 17, 32, 40)  # how much of a prompt others may share
    max_tokens: tuple = (20, 30, 1, 6, None)
    budgets: tuple = (2, 3, 4, 7, 16, 64, 200, None)
    thresholds: tuple = (0, 0, 1, 5)
    methods: tuple = (None, "none", "ngram", "draft_model", "self", "quantized")
    most_requests: int = 5
    adapters: tuple = (None,)  # their ranks
    interludes: tuple = (None,)  # what may come just before a request
    homes: tuple = ()  # where the weights may lie: "copied", "mapped", "paged", or "2 by 1" ranks
    has_rollouts: bool = False  # whether requests may have a thinking budget, or be interrupted


SEEING = Scale(longest=128, max_tokens=(12, 1, 6), methods=(None, "ngram"), most_requests=4)
ADAPTED = Scale(families=("ouro", "llama", "huginn", "qwen3_5", "gemma4"), adapters=(None, 3, 18))
MIXED = replace(
    SEEING, adapters=(None, 3), interludes=(None, None, "update", "forget", "recompute")
)
MIXED = replace(MIXED, methods=Scale.methods)
EVERYTHING = replace(
    MIXED,
    families=("qwen3_moe", "qwen3_5_moe", "gpt_oss"),
    stems=(0, 17, 80, 80),
    methods=("eagle3", "eagle3", "ngram", "draft_model"),
    homes=("copied", "mapped", "paged"),
    has_rollouts=True,
)
THINK = 3


def some(*values):
    return st.sampled_from(values)


@st.composite
def answer_options(draw, family, scale):
    has_int8_cache = scale.device == "cpu" and family not in HAS_ENTRIES
    options = {
        "device": scale.device,
        "max_model_len": scale.longest,
        "kv_cache_dtype": draw(some("auto", "float32", *["int8"] * has_int8_cache)),
        "quantization": draw(some(*scale.quantizations)),
        "pooler_config": draw(some(None, PoolerConfig(pooling_type="MEAN"))),
    }
    if family in LOOPS:
        options["kv_layout"] = draw(some("last_exited", "last_exited", "shared"))
    return options


@st.composite
def schedules(draw, scale, fixed):
    def pick(name, *values):
        return fixed[name] if name in fixed else draw(some(*values))

    seqs = pick("max_num_seqs", 8, 8, 3, 1)
    budget = pick("max_num_batched_tokens", *scale.budgets)
    must_chunk = budget is not None and budget < scale.longest
    chunking = must_chunk or pick("enable_chunked_prefill", True, True, False)
    block_size = pick("block_size", 2, 4, 8, 16, 32)
    cache = {"num_blocks": scale.longest // block_size + pick("spare_blocks", 0, 1, 3, 100)}
    partials, long_partials = pick(
        "partials", (None, None), (None, None), (1, 1), (3, 1), (None, 2)
    )
    return fixed.get("cache", cache) | {
        "max_num_partial_prefills": partials,
        "max_long_partial_prefills": long_partials,
        "prefill_schedule_interval": pick("prefill_schedule_interval", 1, 1, 3),
        "disable_chunked_mm_input": fixed.get("disable_chunked_mm_input", False),
        "encoder_cache_size": pick("encoder_cache_size", 1000, 0),
        "block_size": block_size,
        "max_num_batched_tokens": budget,
        "max_num_seqs": min(seqs, budget or seqs),
        "enable_chunked_prefill": chunking,
        "long_prefill_token_threshold": pick("threshold", *scale.thresholds) if chunking else 0,
        "enable_prefix_caching": pick("enable_prefix_caching", True, True, False),
        "target_step_ms": pick("target_step_ms", None, 0.01) if chunking and not budget else None,
        "watermark": pick("watermark", 0, 0, 0.2),
        "threads": pick("threads", 1, 2, 3),
        "pack_weights": pick("pack_weights", None, None, True, False),
        "scheduling_policy": pick("scheduling_policy", "priority", "priority", "fcfs"),
        "preemption_mode": pick("preemption_mode", "recompute", "swap"),
        "swap_space": pick("swap_space", 1, 1, 5e-5),
    }


@st.composite
def speculations(draw, family, scale):
    method = draw(some(*scale.methods))
    if not method or (method == "self" and family not in LOOPS):
        return None
    own = {
        "none": {},
        "quantized": {},
        "eagle3": {"model": st.just("head")},
        "ngram": {"prompt_lookup_min": st.just(1)},
        "draft_model": {"model": some("own", *() if family in VISION else ("stranger", "lfm2"))},
        "self": {"draft_loops": st.integers(1, LOOPS.get(family, 2) - 1)},
    }
    lengths = {"num_speculative_tokens": some(3, 1, 7), "adaptive": some(False, False, True)}
    return {"method": method} | draw(st.fixed_dictionaries(lengths | own[method]))


@st.composite
def requests(draw, family, scale):
    prompt = draw(some(*STEMS))[: draw(some(*scale.stems))]
    prompt += draw(st.lists(st.integers(0, 271), min_size=0 if prompt else 1, max_size=6))
    kind = draw(some("usual", "thinking", "interrupted")) if scale.has_rollouts else "usual"
    optional = {
        "n": some(2, 3),
        "top_k": some(3, 50),
        "top_p": some(0.3, 0.9),
        "min_p": some(0.05),
        "min_tokens": some(1),
        "presence_penalty": some(-1.0, 0.5),
        "frequency_penalty": some(-0.5, 0.3),
        "repetition_penalty": some(0.7, 1.3),
        "logit_bias": some({2: 3.0}, {70: 5.0}),
        "allowed_token_ids": some([2, 69, 70, 71, 200]),
        "stop": some(["b"], ["ab", "!"]),
        "prompt_logprobs": some(0, 2),
        "logprob_token_ids": some([7, 3]),
        "noise_key": some(0, 7),
        "noise_offset": some(0, 5),
    }
    names = draw(st.lists(some(*optional), max_size=3, unique=True))
    params = {name: draw(optional[name]) for name in names}
    if "allowed_token_ids" not in params and (form := draw(some(*[None] * 9, *FORMS))):
        params["structured_outputs"] = StructuredOutputsParams(**form)
    params |= {"temperature": draw(some(0, 0.7, 1.5)), "seed": draw(some(0, 1))}
    params |= {"max_tokens": draw(some(*scale.max_tokens)), "logprobs": draw(some(1, 0, 3))}
    if family in LOOPS and draw(st.booleans()):
        params["max_loops"] = draw(st.integers(1, LOOPS[family]))
    if family == "ouro" and draw(some(True, True, False)):
        params["exit_threshold"] = draw(some(0.3, 0.6, 0.9))
        params["min_loops"] = draw(st.integers(1, params.get("max_loops", 2)))
    if kind == "thinking":
        prompt, params["thinking_token_budget"] = [*prompt, THINK], draw(some(0, 3))
    elif kind == "interrupted":
        params = {"noise_key": 7, "noise_offset": 0, "max_tokens": 12, "logprobs": 1}
    given = ids(prompt)
    if family in VISION and (pictures := draw(st.lists(some(*PICTURES), max_size=2))):
        given = seeing(family, draw(some("", "A text")), *pictures, draw(some("", "?", "And so?")))
    task = draw(some(*[None] * 6, "embed", "token_embed"))
    return {
        "prompt": given | draw(some({}, {}, {"cache_salt": "x"})),
        "params": PoolingParams(task=task) if task else SamplingParams(**params),
        "priority": draw(st.integers(-1, 2)),
        "delay": draw(some(0, 0, 1, 3, 8, 20)),
        "aborts_after": draw(some(None, None, None, None, 1, 4, 12)),
        "interrupted_at": draw(some(1, 5)) if kind == "interrupted" and not task else None,
        "adapter": draw(some(*scale.adapters)),
        "after": draw(some(*scale.interludes)),
    }
