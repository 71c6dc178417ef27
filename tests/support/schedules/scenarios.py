"""The property test's scenarios. Each opens with requests that are sure to cause its events."""

from dataclasses import dataclass, field, replace

from samebits import PoolingParams, SamplingParams, StructuredOutputsParams

from ..driving import ids
from ..families import HAS_WINDOW, HYBRIDS, WINDOW
from ..images import VISION, seeing
from .strategies import (
    ADAPTED,
    EVERYTHING,
    FORMS,
    LOOPS,
    MIXED,
    PICTURES,
    SEEING,
    STEMS,
    THINK,
    Scale,
)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    events: tuple  # that every example must show
    opening: tuple  # each arrives once the one before has a token, or with it if `together`
    together: bool = False
    gap: int | None = None  # or after so many steps
    families: tuple = ()
    options: dict = field(default_factory=dict)  # that change answers
    schedule: dict = field(default_factory=dict)
    drafts: dict | None = None  # a "model" is a family, or "own"


def request(
    prompt, priority=0, aborts_after=None, adapter=None, after=None, interrupted_at=None, **params
):
    defaults = {"temperature": 0, "ignore_eos": True, "logprobs": 1, "max_tokens": 20}
    return {
        "prompt": prompt if isinstance(prompt, dict) else ids(prompt),
        "params": params.get("pooling") or SamplingParams(**defaults | params),
        "priority": priority,
        "aborts_after": aborts_after,
        "interrupted_at": interrupted_at,
        "adapter": adapter,
        "after": after,
    }


def scenarios(scale):
    """The basic scenarios, for any scale whose longest stem is at least 32."""
    long, other = STEMS[0][: max(scale.stems)], STEMS[1][:9]
    tokens = {"max_tokens": scale.max_tokens[0]}
    roomy = {"max_num_batched_tokens": scale.longest, "threshold": 0, "spare_blocks": 100}
    roomy |= {"max_num_seqs": 8, "prefill_schedule_interval": 1, "partials": (None, None)}
    # A throttled prefill could come after drafts have finished the request that it should displace.
    urgent = {"scheduling_policy": "priority", "max_num_seqs": 1, "prefill_schedule_interval": 1}
    slow_then_urgent = (request(long, 2, **tokens), request(other, -1, **tokens))
    smallest = min(filter(None, scale.budgets))
    return {
        "chunks": Scenario(
            events=("chunk",),
            opening=(request(long, **tokens),),
            schedule={"max_num_batched_tokens": smallest},
        ),
        "mixed batches": Scenario(
            events=("mixed batch",),
            opening=(request(long, **tokens), request(other, **tokens)),
            together=True,
            schedule=roomy,
        ),
        "hits": Scenario(
            events=("hit",),
            opening=(request(long, **tokens), request([*long, 7], **tokens)),
            schedule={"enable_prefix_caching": True},
        ),
        "displacements": Scenario(
            events=("preemption",),
            opening=slow_then_urgent,
            schedule=urgent | {"preemption_mode": "recompute"},
        ),
        "swaps": Scenario(
            events=("swap",),
            opening=slow_then_urgent,
            schedule=urgent | {"preemption_mode": "swap", "swap_space": 1},
        ),
        "ngram": Scenario(
            events=("draft kept", "draft rejected"),
            opening=(request([9, 70, 71, 9], allowed_token_ids=[70], max_tokens=6),),
            schedule=roomy,
            drafts=_drafts("ngram", prompt_lookup_min=1),
        ),
    }


def small_scenarios():
    """The basic scenarios, and those that need many steps or a looped model."""
    base, prompt, other = scenarios(Scale()), STEMS[0][:17], STEMS[1][:9]
    roomy = base["mixed batches"].schedule
    # Whatever drafts, a lone allowed token is kept. Of many random ones, some are not.
    kept_then_rejected = (
        request(other, allowed_token_ids=[70]),
        request(prompt, temperature=1, seed=0, max_tokens=40),
    )
    drafting = {"events": ("draft kept", "draft rejected"), "opening": kept_then_rejected}
    drafting |= {"schedule": roomy}
    chunks = {"events": ("chunk",), "opening": (request(prompt),)}
    form = StructuredOutputsParams(**FORMS[0])
    return base | {
        "chunks of 3": Scenario(**chunks, schedule={"max_num_batched_tokens": 3}),
        "chunks of 4": Scenario(**chunks, schedule={"max_num_batched_tokens": 4}),
        "int8": Scenario(
            **chunks, schedule={"max_num_batched_tokens": 7}, options={"quantization": "int8"}
        ),
        "int4": Scenario(
            **chunks, schedule={"max_num_batched_tokens": 16}, options={"quantization": "int4"}
        ),
        "a full pool": Scenario(
            events=("preemption",),
            opening=(request(prompt, max_tokens=None), request(other, max_tokens=None)),
            schedule={"spare_blocks": 0, "watermark": 0, "max_num_seqs": 2},
        ),
        "a change of the weights' form": Scenario(
            events=("unpacked weights",),
            opening=(request(prompt, n=3),),
            families=("llama",),
            options={"dtype": "bfloat16", "quantization": None},
            schedule=roomy | {"pack_weights": None},
        ),
        "aborts": Scenario(events=("abort",), opening=(request(prompt, aborts_after=2),)),
        "grammars": Scenario(
            events=("grammar",), opening=(request(prompt, structured_outputs=form),)
        ),
        "pooling": Scenario(
            events=("chunk", "pooling"),
            opening=(request(prompt, pooling=PoolingParams(task="embed")),),
            schedule={"max_num_batched_tokens": 7},
        ),
        "partial prefills": Scenario(
            events=("short overtakes long",),
            opening=(request(STEMS[0][:30]), request(STEMS[1][:30]), request([8, 9])),
            together=True,
            schedule=roomy | {"max_num_batched_tokens": 8, "partials": (2, 1)},
        ),
        "throttled prefills": Scenario(
            events=("prefill sits a step out",),
            opening=(request(other[:2]), request(STEMS[0][:30])),
            schedule=roomy | {"max_num_batched_tokens": 8, "prefill_schedule_interval": 3},
        ),
        "mixed depths": Scenario(
            events=("span left in flight",),
            opening=(request(other, max_loops=1), request(prompt)),
            families=tuple(LOOPS),
            schedule=roomy,
        ),
        "early exits": Scenario(
            events=("early exit",),
            opening=(request(prompt, exit_threshold=0.3),),
            families=("ouro",),
        ),
        "draft_model": Scenario(**drafting, drafts=_drafts("draft_model", model="stranger")),
        "penalised drafts": Scenario(
            events=("draft kept",),
            opening=(request(other, allowed_token_ids=[70, 71, 72], frequency_penalty=2.0),),
            schedule=roomy,
            drafts=_drafts("draft_model", model="own"),
        ),
        "drafts under a given noise": Scenario(
            events=("draft kept",),
            opening=(request(other, temperature=1, noise_key=7, noise_offset=0),),
            schedule=roomy,
            drafts=_drafts("draft_model", model="own"),
        ),
        "quantized": Scenario(
            events=("draft kept",),
            opening=kept_then_rejected,
            schedule=roomy,
            drafts=_drafts("quantized"),
        ),
        "scores": Scenario(
            events=("scores from the cache",),
            opening=tuple(request([*STEMS[0][:40], x], prompt_logprobs=2) for x in (7, 8)),
            together=True,
            schedule=roomy | {"enable_prefix_caching": True},
        ),
        "self": Scenario(**drafting, families=("ouro",), drafts=_drafts("self", draft_loops=1)),
    }


def window_scenarios():
    long, other = STEMS[0][:40], STEMS[1][:9]
    roomy = scenarios(Scale())["mixed batches"].schedule | {"block_size": 4}
    windowed = {"families": tuple(HAS_WINDOW)}
    # All of max_model_len for its full-attention layer, and five blocks for its other two.
    scant = {"kv_cache_memory_bytes": (16 + 2 * 5) * (4 * 2 * 2 * 24 * 4)}
    return {
        "a chunk longer than the window": Scenario(
            **windowed,
            events=("chunk longer than the window",),
            opening=(request(long),),
            schedule=roomy | {"max_num_batched_tokens": 16},
        ),
        "a hit after blocks have slid out": Scenario(
            **windowed,
            events=("hit on blocks that slid out",),
            opening=(request(long), request([*long[:17], 7])),
            schedule=roomy | {"enable_prefix_caching": True},
        ),
        "a draft across the window's edge": Scenario(
            **windowed,
            events=("draft past the window",),
            opening=(request(other[:3], allowed_token_ids=[70]),),
            schedule=roomy,
            drafts=_drafts("draft_model", model="own", num_speculative_tokens=WINDOW + 1),
        ),
        "a full pool of windows": Scenario(
            families=("ministral",),
            events=("preemption",),
            opening=(request(other[:2]), request(long[:2])),
            options={"kv_cache_dtype": "float32"},
            schedule=roomy | {"cache": scant, "max_num_batched_tokens": 4, "watermark": 0},
            drafts=_drafts("ngram", prompt_lookup_min=1),
        ),
    }


def hybrid_scenarios():
    base, long, other = small_scenarios(), STEMS[0][:40], STEMS[1][:9]
    hybrid, roomy = {"families": tuple(HYBRIDS)}, base["mixed batches"].schedule
    caching = roomy | {"enable_prefix_caching": True, "block_size": 4}
    scant = {"kv_cache_memory_bytes": 2 * 9 * 72_192}  # nine states, which let two sequences run
    return {
        "a state at a junction": Scenario(
            **hybrid,
            events=("hit",),
            opening=(request(long), request([*long[:17], 7])),
            together=True,
            schedule=caching,
        ),
        "a preemption in mid-prefill": Scenario(
            **hybrid,
            events=("preemption in mid-prefill",),
            opening=(request(long, 2), request(other, -1)),
            gap=2,
            schedule=caching
            | {"scheduling_policy": "priority", "max_num_seqs": 1, "max_num_batched_tokens": 7},
        ),
        "a hybrid drafter": replace(
            base["draft_model"],
            # Its own drafts would all be kept.
            families=(*(name for name in HYBRIDS if name != "granite_hybrid"), "llama"),
            drafts=_drafts("draft_model", model="granite_hybrid", num_speculative_tokens=4),
        ),
        "a quantised hybrid": replace(base["quantized"], **hybrid),
        "a hybrid's scores": replace(base["scores"], **hybrid),
        "a full pool of states": Scenario(
            families=("qwen3_5",),
            events=("hit",),
            opening=(request(long), request([*long, 7])),
            options={"kv_cache_dtype": "auto"},
            schedule=caching | {"cache": scant},
            drafts=_drafts("ngram", prompt_lookup_min=1),
        ),
    }


def adapter_scenarios():
    base, prompt = small_scenarios(), STEMS[0][:17]
    mixed = Scenario(
        events=("several adapters in a step",),
        opening=tuple(request(prompt, adapter=rank) for rank in ADAPTED.adapters),
        together=True,
        schedule=base["mixed batches"].schedule,
    )
    names = ("int4", "hits", "displacements", "swaps", "ngram", "draft_model", "self", "pooling")
    adapted = {
        name: replace(base[name], opening=tuple(x | {"adapter": 3} for x in base[name].opening))
        for name in names
    }
    return adapted | {"several adapters": mixed}


def _chunk_of(family):
    return "chunk" if family == "gemma3_vl" else "chunk ends in an image"


def image_scenarios(family):
    def look(*parts, **others):
        return request(seeing(family, *parts), **others)

    base, one, other = scenarios(SEEING), *PICTURES[:2]
    roomy = base["mixed batches"].schedule
    urgent = (look("See", one, "?", priority=2), look(other, priority=-1))
    found = {
        "a chunk ends in an image": Scenario(
            events=(_chunk_of(family),),
            opening=(look("See", one, other),),
            schedule={"max_num_batched_tokens": 7},
        ),
        "a hit past an image": Scenario(
            events=("hit past an image",),
            opening=(look(one, "What is in this?"), look(one, "What is in this? Say.")),
            schedule={"enable_prefix_caching": True, "block_size": 4},
        ),
        "recompute": replace(base["displacements"], opening=urgent),
        "swap": replace(base["swaps"], opening=urgent),
        "drafts": Scenario(
            events=("draft kept",),
            opening=(look(one, "?", allowed_token_ids=[70]),),
            schedule=roomy,
            drafts=_drafts("draft_model", model="own"),
        ),
        "whole images": Scenario(
            events=("chunk",),
            opening=(look("A text that leaves too little room. ", one),),
            schedule=roomy | {"max_num_batched_tokens": 40, "disable_chunked_mm_input": True},
        ),
        "whole images, paced": Scenario(
            events=("chunk",),
            opening=(request([8, 9]), look(one, other)),
            schedule=roomy
            | {"max_num_batched_tokens": None, "enable_chunked_prefill": True}
            | {"target_step_ms": 0.01, "disable_chunked_mm_input": True},
        ),
    }
    return {name: replace(x, families=(family,)) for name, x in found.items()}


def mixed_scenarios():
    """Several features in one request."""
    long, hybrids = STEMS[0][:40], ("qwen3_5", "granite_hybrid", "lfm2")
    roomy = scenarios(MIXED)["mixed batches"].schedule
    caching = roomy | {"enable_prefix_caching": True, "block_size": 4}
    displacing = {"scheduling_policy": "priority", "max_num_seqs": 1, "max_num_batched_tokens": 7}
    forced = {"allowed_token_ids": [70], "adapter": 3}
    found = {
        "a hybrid with an adapter, the disk tier and speculation": Scenario(
            families=hybrids,
            events=("hit on disk", "draft kept", "draft rejected"),
            opening=(
                request(long, adapter=3, max_tokens=1),
                request([*long, 70, 71, 70, 71], after="forget", **forced),
            ),
            schedule=caching,
            drafts=_drafts("ngram", prompt_lookup_min=1),
        ),
        "an update between requests": Scenario(
            families=(*hybrids, "llama", "ouro", "gemma4_experts"),
            events=("update beside running requests", "hit", "draft kept"),
            opening=(
                request(long, **forced),
                request([*long, 7], after="update", **forced),
                request([*long, 8], **forced),
            ),
            schedule=caching,
            drafts=_drafts("quantized"),
        ),
        "the first weights again, from the disk": Scenario(
            families=(*hybrids, "gemma3"),
            events=("hit on disk",),
            opening=(
                request(long),
                request([*long, 7], after="update"),
                request(STEMS[1][:9], after="update"),
                request([*long, 8], after="forget"),
            ),
            schedule=caching,
        ),
    }
    for family in VISION:
        look = seeing(family, "See", PICTURES[0], "What is in this?")
        found[f"an adapted image is preempted in {family}"] = Scenario(
            families=(family,),
            events=(_chunk_of(family), "preemption in mid-prefill"),
            opening=(request(look, 2, adapter=3), request(long, -1)),
            gap=2,
            schedule=caching | displacing | {"encoder_cache_size": 0},
        )
        found[f"an update between images in {family}"] = Scenario(
            families=(family,),
            events=("update beside running requests",),
            opening=(request(look), request(look, after="update")),
            schedule=caching | {"encoder_cache_size": 1000},
        )
    return found


def head_scenarios():
    """An EAGLE-3 head. The noise outweighs the logits, so some of its random drafts are kept."""
    base, hot = small_scenarios(), {"temperature": 5, "seed": 0, "max_tokens": 20}
    drafting = request(STEMS[1][:9], **hot)
    found = {
        name: replace(
            base[name],
            events=(*base[name].events, "draft kept"),
            opening=(*base[name].opening, drafting),
            schedule={"max_num_batched_tokens": 7, "threshold": 0} | base[name].schedule,
        )
        for name in ("hits", "displacements", "swaps", "grammars", "pooling", "scores")
    }
    families = ("llama", "qwen3_5", "ministral", "mistral_windowed", "mixtral", "lfm2")
    drafts = _drafts("eagle3", model="head")
    return {name: replace(x, families=families, drafts=drafts) for name, x in found.items()}


def everything_scenario():
    """The features of a rollout, all in the same few steps."""
    shared, hot = STEMS[0][:80], {"temperature": 5, "noise_key": 7, "noise_offset": 0}
    roomy = scenarios(EVERYTHING)["mixed batches"].schedule
    return Scenario(
        events=("decodes behind a shared prefix", "draft kept", "budget spent", "continuation"),
        opening=(
            request([*shared, THINK], thinking_token_budget=3, n=2, logit_bias={4: -100}, **hot),
            request([*shared, 7], interrupted_at=3, adapter=3, **hot),
        ),
        together=True,
        schedule=roomy | {"enable_prefix_caching": True},
        drafts=_drafts("eagle3", model="head"),
    )


def _drafts(method, **own):
    return {"method": method, "num_speculative_tokens": 3, "adaptive": False} | own
