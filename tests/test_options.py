"""`SamplingParams` and the engine's options."""

import math
from pathlib import Path

import numpy as np
import pytest

from samebits import LLM, SamplingParams
from samebits.config import EngineConfig

BAD_PARAMS = {
    "n": [0, 1.5, True],
    "max_tokens": [-1, "3"],
    "min_tokens": [-1, 17],
    "temperature": [-1, math.nan, math.inf, None, 10**400],
    "top_k": [-2, 0.5],
    "top_p": [0, 1.1, math.nan],
    "min_p": [-0.1, 2],
    "seed": [0.5, 2**64],
    "presence_penalty": [3, math.nan],
    "frequency_penalty": [-3],
    "repetition_penalty": [0, -1],
    "logit_bias": [{1: math.nan}, {1: 101}, {"a": 1}, [1]],
    "allowed_token_ids": [[], [-1], 5],
    "stop": ["", [""], [1]],
    "ignore_eos": ["no"],
    "logprobs": [-2],
    "exit_threshold": [1.5],
    "min_loops": [0],
}


@pytest.mark.parametrize(("name", "value"), [(k, x) for k, xs in BAD_PARAMS.items() for x in xs])
def test_bad_parameters_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 24}, "block_size"),
        ({"threads": 0}, "threads"),
        ({"watermark": 1}, "watermark"),
        ({"swap_space": math.nan}, "swap_space"),
        ({"scheduling_policy": "lifo"}, "scheduling_policy"),
        ({"max_num_seq": 1}, "did you mean max_num_seqs"),
        ({"max_num_seqs": 9, "max_num_batched_tokens": 8}, "at least max_num_seqs"),
        ({"enable_chunked_prefill": False, "long_prefill_token_threshold": 4}, "threshold"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 64}, r"max_model_len \(512"),
        ({"max_model_len": 64, "long_prefill_token_threshold": 65}, "threshold"),
        ({"max_model_len": 513}, "at most 512"),
        ({"max_model_len": 256, "num_blocks": 4}, "holds only 64"),
        ({"num_blocks": 4, "kv_cache_memory_bytes": 10**6}, "give one"),
        ({"kv_cache_memory_bytes": 10}, "one block"),
        ({"num_blocks": 10**13}, "num_blocks asks for"),
        ({"num_loops": 2}, "not a looped"),
        ({"revision": "main"}, "is a folder"),
    ],
)
def test_bad_options_are_named(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny, **options)


@pytest.mark.filterwarnings("error")
def test_numpys_numbers_paths_and_any_iterable_become_plain_values():
    given = SamplingParams(
        n=np.int64(2),
        temperature=np.float32(0.5),
        top_p=1,
        allowed_token_ids=np.array([3, 4]),
        stop_token_ids=range(2),
        stop=("a",),
        logit_bias={np.int32(1): np.float16(2)},
    )
    lists = {"allowed_token_ids": [3, 4], "stop_token_ids": [0, 1], "stop": ["a"]}
    assert repr(given) == repr(SamplingParams(n=2, temperature=0.5, logit_bias={1: 2.0}, **lists))
    assert EngineConfig(trace_file=Path("a"), threads=np.int8(1)) == EngineConfig(
        trace_file="a", threads=1
    )
