"""Every engine option, once. `LLM`'s keywords and the command line are derived from this."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Interval

from .refusals import exceeds, refuse_options
from .util import checks
from .util.fields import Count, PositiveInt, check_fields, decoded
from .vllm_options.engine import ENGINE, POOLER, SPECULATION
from .vllm_options.table import also_takes, annotations

log = logging.getLogger(__name__)

MAX_PACED_TOKENS = 2048  # the most prefill tokens in one paced step
MAX_IMAGES = 256  # the default limit for one prompt


# The speculation that checks claimed answers. More drafts would run no faster, and would waste more
# where a text tokenises differently.
CHECKING_DRAFTS: dict[str, Any] = {
    "method": "prediction",
    "num_speculative_tokens": 47,
    "adaptive": False,
}


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    num_speculative_tokens: Annotated[int, Interval(ge=1, le=64)] = 8
    """Most drafts for one sequence in one step."""
    method: Literal[
        "ngram", "mtp", "eagle3", "draft_model", "self", "quantized", "prediction", "none"
    ] = "draft_model"
    """Where drafts come from. Default: eagle3 or draft_model, whichever suits a given model, and
    otherwise ngram."""
    adaptive: bool = True
    """Draft only as many as acceptance and the step's cost repay."""
    model: str | None = None
    """For draft_model: a smaller model with the same tokenizer. For eagle3: the head."""
    draft_loops: PositiveInt | None = None
    """For self: the loops that make a draft. Default: half of them."""
    prompt_lookup_min: PositiveInt | None = None
    """For ngram: the shortest match that is used. Default: 2."""
    prompt_lookup_max: PositiveInt | None = None
    """For ngram: the length at which matches count as equally good. Default: 16."""

    def __post_init__(self) -> None:
        check_fields(self)
        owners = {"draft_loops": "self"}
        owners |= {"model": "eagle3" if self.method == "eagle3" else "draft_model"}
        owners |= {"prompt_lookup_min": "ngram", "prompt_lookup_max": "ngram"}
        for name, method in owners.items():
            if getattr(self, name) is not None and self.method != method:
                raise ValueError(f"{name} belongs to the method {method}, not to {self.method}")
        if self.method in ("draft_model", "eagle3") and not self.model:
            raise ValueError(
                f"speculative_config needs a model, or another method than {self.method}"
            )
        if exceeds(self.prompt_lookup_min, self.prompt_lookup_max):
            raise ValueError("prompt_lookup_min exceeds prompt_lookup_max")


@also_takes(POOLER)
@dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    pooling_type: Literal["CLS", "LAST", "MEAN", "ALL"] | None = None
    """The rows that make an embedding: the first, the last, or the mean of all."""
    use_activation: bool | None = None
    """The default of `PoolingParams.use_activation`."""
    dimensions: PositiveInt | None = None
    """The default of `PoolingParams.dimensions`."""
    truncate_prompt_tokens: Annotated[int, Ge(-1)] | None = None
    """The default of `PoolingParams.truncate_prompt_tokens`: -1 cuts long inputs to fit."""

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    revision: str | None = None
    """Branch, tag or commit of a Hub model."""
    download_dir: str | None = None
    """Where Hub files are kept. Default: the Hub client's cache."""
    tokenizer: str | None = None
    """A Hub id or a folder to take the tokenizer and chat template from. Default: the model's."""
    tokenizer_revision: str | None = None
    """Branch, tag or commit of a Hub tokenizer."""
    chat_template: str | None = None
    """A Jinja file, or the template itself, in place of the checkpoint's."""
    default_chat_template_kwargs: dict[str, Any] | None = None
    """Template variables for chats that do not set them, as in '{"enable_thinking": false}'."""
    hf_overrides: dict[str, Any] | None = None
    """Values that replace those in config.json, as in '{"rope_theta": 1e6}'."""
    generation_config: str = "auto"
    """Where sampling defaults come from: the checkpoint, a folder, or nowhere with `vllm`."""
    override_generation_config: dict[str, Any] | None = None
    """Other sampling defaults, as in '{"temperature": 0.6, "thinking_token_budget": 512}'."""
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = "auto"
    """The type that weights are kept in. `auto` is the stored one."""
    seed: Annotated[int, Interval(ge=-(2**63), lt=2**64)] | None = None
    """Gives each request that has no seed one that repeats from run to run."""
    max_logprobs: Annotated[int, Ge(-1)] | None = None
    """Most logprobs for a token; -1 is no limit. Default: 20 in a server, otherwise no limit."""
    max_model_len: PositiveInt | None = None
    """Most tokens in a sequence. Default: the model's, or what a given cache size holds."""
    load_format: Literal["auto", "dummy"] = "auto"
    """`dummy` makes seeded weights from config.json alone."""
    quantization: Literal["int8", "int4"] | None = None
    """Round the weights to 8 or 4 bits as they load. Under `int4` the embedding and head get 8."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to compute."""
    threads: Annotated[int, Interval(ge=1, le=1024)] | None = None
    """CPU threads of each rank. Default: one a physical core, within the affinity and the quota."""
    tensor_parallel_size: Annotated[int, Interval(ge=1, le=256)] = 1
    """Ranks that divide each layer's outputs. Take one for each memory node."""
    pipeline_parallel_size: Annotated[int, Interval(ge=1, le=256)] = 1
    """Ranks, or sets of tensor ranks, that divide the layers. Take one for each machine."""
    rank_launcher: str | None = None
    """The command that starts ranks on other machines, as in "srun" or "mpiexec -hosts a,b"."""
    master_addr: str | None = None
    """With rank_launcher: the address at which ranks reach this machine. Default: its name's."""
    pack_weights: bool | None = None
    """On a CPU, keep bfloat16 weights in 12 bits without loss. Default: while that is faster."""
    map_weights: bool | None = None
    """Prepare a file of the weights once, and map it. Default: if it exists, or memory is short."""
    weights_memory_bytes: PositiveInt | None = None
    """Most memory for weights. Beyond it, experts and large embedding tables stay on disk."""
    prepared_dir: str | None = None
    """Where prepared files are kept. Default: `prepared`, beside the compiled kernels."""
    prepared_dir_bytes: PositiveInt | None = None
    """Most that the prepared files take. Default: 64 GiB, or one larger file alone."""

    num_loops: PositiveInt | None = None
    """Depth of a looped model, for prompts and outputs. Default: the checkpoint's."""
    kv_layout: Literal["last_exited", "shared"] = "last_exited"
    """`last_exited` keeps keys and values for every loop; `shared` keeps one set for all."""
    initial_state: Literal["noise", "zeros"] = "noise"
    """What Huginn's recurrent state starts from."""

    block_size: int = 16
    """Tokens in a cache block: a power of two from 2 to 256."""
    num_blocks: PositiveInt | None = None
    """Usable cache blocks, in each cache group."""
    kv_cache_memory_bytes: PositiveInt | None = None
    """Size of the cache. Default: what the weights leave on a GPU, and half of it on a CPU."""
    max_cache_bytes: PositiveInt | None = None
    """Most that the cache may take. Unlike a given size, it leaves max_model_len as it is."""
    gpu_memory_utilization: Annotated[float, Interval(gt=0, le=1)] = 0.9
    """Share of a GPU's memory that the weights, the cache and activations may take."""
    kv_cache_dtype: Literal["auto", "float32", "int8"] = "auto"
    """`auto` is float16, and `int8` half its size. With `float32` a GPU computes in float32 too."""
    enable_prefix_caching: bool = True
    """Reuse the cache blocks of earlier requests that began alike."""
    kv_cache_dir: str | None = None
    """A folder that keeps the prefix cache across restarts, and shares it between processes."""
    kv_cache_dir_bytes: PositiveInt = 16 << 30
    """Most that the folder holds. What was used least recently goes first."""

    max_num_batched_tokens: PositiveInt | None = None
    """Tokens in one step. Default: chosen for each step from measured costs."""
    max_num_seqs: PositiveInt | None = None
    """Sequences that run at once. Default: 128, or the token budget if that is smaller."""
    long_prefill_token_threshold: Count = 0
    """Most tokens of one sequence in one step; 0 is no limit."""
    enable_chunked_prefill: bool = True
    """Split prompts across steps."""
    max_num_partial_prefills: PositiveInt | None = None
    """Prompts that a step may leave part-way. They share its budget. Default: no limit."""
    max_long_partial_prefills: PositiveInt | None = None
    """Long prompts among those. Short ones overtake the long ones that wait. Default: no limit."""
    prefill_schedule_interval: PositiveInt = 1
    """While anything decodes, prompts advance only in every so many steps."""
    watermark: Annotated[float, Interval(ge=0, lt=1)] = 0.0
    """Share of the cache that admission leaves free for running sequences to grow into."""
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    """Under `priority`, lower values run first and displace higher ones."""
    preemption_mode: Literal["recompute", "swap"] = "recompute"
    """Whether a preempted sequence's cache is computed again or saved."""
    swap_space: Annotated[float, Ge(0)] = 4.0
    """GiB for saved caches. When it is full, preemption falls back to recompute."""
    target_step_ms: Annotated[float, Gt(0)] | None = None
    """Step time to aim at while anything decodes. Default: 100, or three decode steps if longer."""

    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    """`processed_logprobs` are those of the distribution that was sampled. A prompt's stay raw."""
    return_sampling_mask: bool = False
    """Under top-k, top-p or min-p, report the tokens that each token was drawn from."""
    lora_modules: list[str] | None = None
    """Adapters for a server or a batch, each as NAME=FOLDER. A request names one as its model."""
    max_loras: PositiveInt | None = None
    """Most adapters that run at once. Default: no limit."""
    max_lora_rank: PositiveInt = 1024
    """An adapter of a higher rank is refused."""

    runner: Literal["auto", "generate", "pooling"] = "auto"
    """`pooling` loads a language model without its head, only to embed."""
    convert: Literal["auto", "none", "embed", "classify"] = "auto"
    """`embed` leaves out any head. `classify` reads a classifier's, whatever the architecture."""
    pooler_config: PoolerConfig | None = None
    """In place of the checkpoint's pooling, as in '{"pooling_type": "MEAN"}'."""

    limit_mm_per_prompt: dict[Literal["image", "video", "audio"], Count] | None = None
    """Most images in a prompt, as in '{"image": 4}'. Default: 256."""
    mmproj: str | None = None
    """A GGUF model's image encoder. Default: the one in its repository or its own folder."""
    language_model_only: bool = False
    """Leave out the image encoder, and refuse images."""
    mm_processor_kwargs: dict[str, Any] | None = None
    """Values that replace those in preprocessor_config.json."""
    disable_chunked_mm_input: bool = False
    """Never end a chunk inside an image."""
    encoder_cache_size: Count = 8192
    """Tokens of encoded images that are kept for later requests."""

    speculative_config: SpeculativeConfig | None = None
    """As in '{"method": "quantized"}'. Default, unless the budget is fixed: mtp, or ngram."""

    trace_file: str | None = None
    """Record every step here, for `samebits timeline`."""
    record: str | None = None
    """A folder that keeps every request and its answer, for `samebits replay`. It holds prompts."""
    record_bytes: Annotated[int, Ge(1 << 20)] = 16 << 30
    """Most that the record holds. The episodes that ended longest ago go first."""

    def __post_init__(self) -> None:
        if not isinstance(self.speculative_config, SpeculativeConfig | None):
            vars(self)["speculative_config"] = _speculation_from(self.speculative_config)
        if isinstance(self.pooler_config, Mapping):
            vars(self)["pooler_config"] = PoolerConfig(**self.pooler_config)
        check_fields(self)
        checks.one_of("block_size", self.block_size, [2**power for power in range(1, 9)])
        self.named_adapters()
        refuse_options(self)
        budget, seqs, length = self.max_num_batched_tokens, self.max_num_seqs, self.max_model_len
        if budget and seqs and length and budget > seqs * length:
            log.warning("max_num_batched_tokens exceeds max_num_seqs * max_model_len")

    def named_adapters(self) -> dict[str, str]:
        """The folder of each of `lora_modules`, by name. vLLM's JSON form is read too."""
        named = {}
        for entry in self.lora_modules or ():
            name, _, path = entry.partition("=")
            if isinstance(keys := decoded(entry), dict):
                name, path = str(keys.get("name") or ""), str(keys.get("path") or "")
            if not name or not path or name in named:
                checks.refuse("each of lora_modules", "NAME=FOLDER, with a name of its own", entry)
            named[name] = path
        return named

    @property
    def paced(self) -> bool:
        return self.enable_chunked_prefill and self.max_num_batched_tokens is None

    @property
    def speculation(self) -> SpeculativeConfig | None:
        """The speculation settings in force, or None."""
        if given := self.speculative_config:
            return None if given.method == "none" else given
        if self.paced and self.kv_layout != "shared":
            return _default_speculation()
        return None

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def most_seqs(self) -> int:
        return self.max_num_seqs or min(128, self.max_num_batched_tokens or 128)

    @property
    def max_images(self) -> int:
        if self.language_model_only:
            return 0
        return (self.limit_mm_per_prompt or {}).get("image", MAX_IMAGES)

    @property
    def longest_chunk(self) -> int:
        """The most tokens that one sequence can be granted in a step."""
        budget = MAX_PACED_TOKENS if self.paced else self.max_num_batched_tokens or 2**31
        return min(budget, self.long_prefill_token_threshold or budget)

    @property
    def computes_in_float32(self) -> bool:
        """Whether a GPU computes in float32.

        A float32 cache would gain nothing from 16-bit activations.
        """
        return self.kv_cache_dtype == "float32"

    @property
    def cpu_only(self) -> str | None:
        """Why these options cannot run on a GPU, if they cannot."""
        given = {
            'kv_cache_dtype="int8"': self.kv_cache_dtype == "int8",
            "a model on several ranks": self.ranks > 1,
            "map_weights": self.map_weights,
            "weights_memory_bytes": self.weights_memory_bytes,
        }
        return next((f"{name} is implemented only on a CPU" for name in given if given[name]), None)

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> "EngineConfig":
        """A config from keywords, which may include vLLM's options that make no difference here."""
        return cls(**ENGINE.sift(options, annotations(cls)))


@functools.cache
def _default_speculation() -> SpeculativeConfig:
    """The default speculation.

    It is not a constant, since checking one needs imports that `--help` should not wait for.
    """
    return SpeculativeConfig(method="ngram")


def _speculation_from(keys: Any) -> SpeculativeConfig:
    if not isinstance(keys, Mapping):
        checks.refuse("speculative_config", "a dict", keys)
    given = SPECULATION.sift(keys, annotations(SpeculativeConfig))
    given.setdefault("method", "draft_model" if "model" in given else "ngram")
    return SpeculativeConfig(**given)
