"""The property test: under any schedule, each request gets exactly what it gets alone.

An example is random but for its scenario. That fixes a few options, and opens with requests that
cannot fail to make its events happen. Random requests join as soon as those have.
"""

import functools
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace

from hypothesis import strategies as st

from samebits import LLM, PoolingParams, RequestOutput, SamplingParams, StructuredOutputsParams
from samebits.config import PoolerConfig

from .driving import answer, assert_nothing_leaked, ids, poison_new_blocks, random_tokens, run
from .families import HAS_WINDOW, HYBRIDS, WINDOW
from .images import VISION, picture, seeing
from .training import write_adapter, write_trained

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


SEEING = Scale(longest=128, max_tokens=(12, 1, 6), methods=(None, "ngram"), most_requests=4)
ADAPTED = Scale(families=("ouro", "llama", "huginn", "qwen3_5", "gemma4"), adapters=(None, 3, 18))
MIXED = replace(SEEING, adapters=(None, 3), interludes=(None, None, "update", "forget"))
MIXED = replace(MIXED, methods=Scale.methods)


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


def request(prompt, priority=0, aborts_after=None, adapter=None, after=None, **params):
    defaults = {"temperature": 0, "ignore_eos": True, "logprobs": 1, "max_tokens": 20}
    return {
        "prompt": prompt if isinstance(prompt, dict) else ids(prompt),
        "params": params.get("pooling") or SamplingParams(**defaults | params),
        "priority": priority,
        "aborts_after": aborts_after,
        "adapter": adapter,
        "after": after,
    }


def some(*values):
    return st.sampled_from(values)


@st.composite
def answer_options(draw, family, scale):
    options = {
        "device": scale.device,
        "max_model_len": scale.longest,
        "kv_cache_dtype": draw(some("auto", "float32")),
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
        "pack_weights": pick("pack_weights", True, True, False),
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
        "adapter": draw(some(*scale.adapters)),
        "after": draw(some(*scale.interludes)),
    }


class Run:
    """Serves one example's requests, and counts what the engine had to do."""

    def __init__(self, llm, loras, versions):
        """`versions` gives the folders of the weights, of which each update takes the next."""
        self.loras, self.versions, self.weights = loras, versions, next(versions)
        self.engine, self.seen, self.step = llm.engine, Counter(), 0
        self.block_size = llm.engine.config.block_size
        self.requests, self.arrived, self.outputs, self.owed = {}, {}, {}, {}

    def open_with(self, scenario):
        for one in scenario.opening:
            name = self.add(one)
            while not scenario.together and one is not scenario.opening[-1]:
                self.advance()
                if name in self.outputs or self.step - self.arrived[name] == scenario.gap:
                    break
        while missing := [event for event in scenario.events if not self.seen[event]]:
            assert self.engine.has_unfinished_requests(), f"the opening showed no {missing}"
            self.advance()

    def finish_with(self, workload):
        for delay in range(max(one["delay"] for one in workload) + 1):
            for one in workload:
                if one["delay"] == delay:
                    self.add(one)
            self.advance()
        while self.engine.has_unfinished_requests():
            self.advance()

    def add(self, one):
        if one["after"] == "update":
            self.seen["update beside running requests"] += self.engine.has_unfinished_requests()
            self.weights = next(self.versions)
            self.engine.updates.update_weights(self.weights)
        elif one["after"] == "forget":  # as a restart would
            if self.engine.parts.offload.disk:
                self.engine.parts.offload.disk.writer.flush()
            self.engine.reset_prefix_cache()
        name = str(len(self.requests))
        self.requests[name], self.arrived[name], self.owed[name] = one, self.step, self.weights
        self.engine.add_request(
            name, one["prompt"], one["params"], one["priority"], self.loras[one["adapter"]]
        )
        return name

    def advance(self):
        for name, one in self.requests.items():
            is_due = self.step - self.arrived[name] == one["aborts_after"]
            if is_due and self.engine.has_request(name):
                self.engine.abort_request(name)
                self.outputs[name] = None
                self.seen["abort"] += 1
        fresh = {output.request_id: output for output in self.engine.step()}
        self.outputs |= fresh
        self.count(self.engine.last_step, fresh)
        self.step += 1
        assert self.step < 20_000, "no progress"

    def count(self, step, fresh):
        in_flight = self.engine.parts.executor.runner.flights
        sampled = {name: x for name, x in fresh.items() if isinstance(x, RequestOutput)}
        choices = [output.outputs[0] for output in sampled.values()]
        running = self.engine.parts.scheduler.running
        waiting = [x for x in self.engine.requests.choices if not x.tables]
        in_prefill = [x for x in running if not x.decoding]
        images = [(x.computed, tile.image) for x in running for tile in x.tiles]
        slid = [x for x in self.engine.parts.scheduler.running if -1 in x.tables.get(WINDOW, ())]
        happened = {
            "chunk": step.grants.keys() - fresh.keys() and not in_flight,
            "mixed batch": len(set(step.grants.values())) > 1,
            "hit": any(output.num_cached_tokens for output in fresh.values()),
            "hit on disk": self.engine.stats().disk_hits,
            "scores from the cache": any(
                x.num_cached_tokens and x.prompt_logprobs for x in sampled.values()
            ),
            "preemption": step.preempted,
            "preemption in mid-prefill": set(step.preempted) - self.outputs.keys(),
            "swap": step.swapped_sequences,
            "span left in flight": in_flight,
            "early exit": any(len(set(choice.exit_loops)) > 1 for choice in choices),
            "grammar": any(self.requests[x]["params"].structured_outputs for x in sampled),
            "draft kept": step.accepted,
            "draft rejected": step.drafted > step.accepted,
            "long context": any(len(x.prompt_token_ids) > 3 * 64 for x in fresh.values()),
            "chunk longer than the window": slid and max(step.grants.values(), default=0) > WINDOW,
            "hit on blocks that slid out": any(
                hit.cached and other.tables[WINDOW][hit.cached // self.block_size - 1] == -1
                for hit in self.engine.parts.scheduler.running
                for other in slid
                if other.arrival < hit.arrival and other.computed > hit.cached
            ),
            "draft past the window": slid and step.accepted > WINDOW,
            "chunk of over 48 rows": max(step.grants.values(), default=0) > 48,
            "several adapters in a step": len({self.requests[x]["adapter"] for x in step.grants})
            > 2,
            "pooling": fresh.keys() - sampled.keys(),
            "short overtakes long": any(
                x.is_long and x.arrival < other.arrival for x in waiting for other in running
            ),
            "prefill sits a step out": any(x.request_id not in step.grants for x in in_prefill),
            "chunk ends in an image": any(at in image[1:] for at, image in images),
            "hit past an image": any(x.tiles and x.cached >= x.tiles[0].stop for x in running),
        }
        self.seen.update(event for event, shown in happened.items() if shown)


@functools.lru_cache(16)
def lone_engine(folder, **options):
    plain = {"enable_chunked_prefill": False, "enable_prefix_caching": False, "threads": 1}
    return LLM(folder, **options, **plain, max_num_seqs=1)


def check_example(data, scenario, scale, folders, trace):
    family = data.draw(some(*scenario.families or scale.families))
    options = data.draw(answer_options(family, scale)) | scenario.options
    schedule = data.draw(schedules(scale, scenario.schedule))
    drafts = scenario.drafts or data.draw(speculations(family, scale))
    if scenario.drafts:
        options.pop("kv_layout", None)
    if drafts and drafts["method"] == "quantized" and options["quantization"] == "int4":
        options["quantization"] = "int8"
    if drafts and options.get("kv_layout") != "shared":
        if name := drafts.get("model"):
            drafts = drafts | {"model": folders[family if name == "own" else name]}
        schedule["speculative_config"] = drafts
    if schedule["enable_prefix_caching"]:
        # Examples find what others have left, unless that could spare the opening its events.
        shares = set(scenario.events) <= {"hit", "hit on disk", "draft kept", "draft rejected"}
        schedule["kv_cache_dir"] = (
            trace.parent / "kv" if shares else tempfile.mkdtemp(dir=trace.parent)
        )
        if "hit on disk" not in scenario.events and data.draw(some(True, True, False)):
            del schedule["kv_cache_dir"]
    trace.unlink(missing_ok=True)
    schedule["trace_file"] = data.draw(some(None, trace))
    workload = data.draw(
        st.lists(requests(family, scale), min_size=1, max_size=scale.most_requests)
    )
    loras = {
        rank: rank and write_adapter(trace.parent / f"{family} {rank}", folders[family], rank, rank)
        for rank in scale.adapters
    }

    def versions():
        while True:
            yield folders[family]
            yield write_trained(trace.parent / f"trained {family}", folders[family])

    with LLM(folders[family], **options, **schedule) as llm:
        poison_new_blocks(llm)
        served = Run(llm, loras, versions())
        served.open_with(scenario)
        served.finish_with(workload)
        assert_nothing_leaked(llm)
    assert not schedule["trace_file"] or '"spans"' in trace.read_text()
    assert llm.fingerprint == lone_engine(served.weights, **options).fingerprint
    for name, one in served.requests.items():
        if output := served.outputs[name]:
            lone = lone_engine(served.owed[name], **options)
            alone = run(lone, one["prompt"], one["params"], lora_request=loras[one["adapter"]])
            assert answer(output) == answer(alone), "the schedule changed an answer"
            assert output.fingerprint == alone.fingerprint


def scenarios(scale):
    """For any scale whose longest stem is at least 32."""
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
    """Those that need many steps, or a looped model."""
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


def image_scenarios(family):
    def look(*parts, **others):
        return request(seeing(family, *parts), **others)

    base, one, other = scenarios(SEEING), *PICTURES[:2]
    roomy = base["mixed batches"].schedule
    urgent = (look("See", one, "?", priority=2), look(other, priority=-1))
    found = {
        "a chunk ends in an image": Scenario(
            events=("chunk ends in an image",),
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
            events=("chunk ends in an image", "preemption in mid-prefill"),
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


def _drafts(method, **own):
    return {"method": method, "num_speculative_tokens": 3, "adaptive": False} | own
