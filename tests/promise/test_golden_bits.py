"""The promise across releases: each case gives the bits that were recorded for it."""

import pytest
from support.checkpoints import TINY
from support.driving import greedy, run
from support.formats import FORMATS, product_digest, recorded_products
from support.goldens import FAMILIES, FOLDER, TEXT, cases_of, compute, digest, recorded, short_hash
from support.training import write_adapter

from samebits import LLM
from samebits.version import NUMERICS

# A hash of each family's goldens, by numerics version. Lines are added here, and never changed.
SEALS = {
    1: {
        "llama": "6e74eb9850aab25e",
        "mistral": "13b8f54e3df1bab4",
        "qwen2": "7ac23983f3cccf61",
        "qwen3": "e4c9a0aa8b051476",
        "nanbeige": "9b5d26f4f413b691",
        "ouro": "3add6049eabd4f66",
        "huginn": "e962ebffb38df9a2",
        "smollm2": "73f76a6486249880",
    },
}
# What version 2 corrected touches no golden.
SEALS[2] = SEALS[1] | {
    "mistral_windowed": "3e06aaa8374bb0ed",
    "ministral": "159a3948df023d73",
    "qwen2_windowed": "ea4e6a20e328f01a",
    "gemma2": "a2625df839b0648b",
    "gemma3": "2c6907024a6c6502",
    "gemma4": "8cd7031c64f6ec43",
    "gemma4_experts": "6da2459499c12f01",
    "phi3": "a445fae3c22b36f8",
    "smollm3": "046287cb80382017",
    "olmo2": "076c9ff50e2aeb27",
    "olmo3": "b20f0894533f0cd7",
    "gpt2": "fca0c32a32b39777",
    "mixtral": "8833542192d34945",
    "qwen3_moe": "5422da54e58ecdda",
    "gpt_oss": "0c4367f090fcc033",
    "qwen3_5": "4427c1310252b2d1",
    "qwen3_5_moe": "d2f09a4b9e06b66e",
    "qwen3_next": "b4ba19201fbb98cf",
    "granite_hybrid": "f4ca058d9fe1321c",
    "lfm2": "10a10e699dd019cc",
    "lfm2_moe": "8bd20d0fd743429b",
    "bert": "7a55f3a628dc9d96",
    "roberta": "5dd96777b5cd2669",
    "xlm-roberta": "0690ac76378bee96",
    "idefics3": "c7abc738979e0a4c",
    "qwen3_5_vl": "319d7e76ef14bab6",
}


# Earlier goldens hold with their seeds given as noise keys.
SEALS[3] = SEALS[2] | {
    "mpnet": "020953e2b5c8a525",
    "distilbert": "c4adc7d356f8998c",
    "modernbert": "0e4d7cb605bcc834",
    "dory": "600f03476bd76223",
    "hrm_text": "afe9ec6907e099ac",
    "inkling2_loop": "1df6ce43d7cfe6b7",
    "deepseek_v3": "a8550fde9739f0bc",
    "glm4_moe_lite": "2bedf3a8bb1b37a5",
    "glm4_moe": "1b72368599e95d3c",
    "minimax_m2": "d56d13babd5893d8",
    "deepseek_v32": "f9d6b36105b40a93",
    "qwen4": "bf4a84175443a74b",
    "qwen4_moe": "e742d6335c7856fd",
    "qwen4_exp": "3b5f76b89b9e8ca2",
    "nemotron_h": "10d62650e4e672b0",
    "kimi_linear": "6816a6bb540626ed",
    "glm5_next": "40a06c501d70b12f",
    "deepseek_v4": "006473e614c3b6d4",
    "qwen3_vl": "d1063b412da8f769",
    "qwen3_vl_moe": "16dc87c8eec19852",
    "gemma3_vl": "fbc8c62beceef401",
}


def each_case():
    for family in FAMILIES:
        for name in cases_of(family):
            is_quick = name in ("bfloat16, plain, auto cache", "float16, int4, float32 cache")
            marks = [] if is_quick else [pytest.mark.slow]
            marks += [pytest.mark.main] if name == "bfloat16, plain, auto cache" else []
            yield pytest.param(family, name, marks=marks)


@pytest.mark.parametrize(("family", "name"), list(each_case()))
def test_the_bits_are_the_recorded_ones(family, name):
    assert compute(family, cases_of(family)[name]) == recorded(family)[name]


def test_goldens_change_only_with_the_numerics_version():
    found = {path.stem: short_hash(recorded(path.stem)) for path in FOLDER.glob("*.json")}
    assert max(SEALS) == NUMERICS
    assert found == SEALS[NUMERICS]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_golden_is_checked(family):
    assert recorded(family).keys() == cases_of(family).keys()


def test_the_bits_of_an_int8_cache():
    with LLM(TINY / "ouro", kv_cache_dtype="int8") as llm:
        assert (
            digest(run(llm, TEXT[:90], greedy(prompt_logprobs=1)))
            == "51cd8c0633db42af 188137dd4c581955"
        )


def test_the_bits_of_an_adapter_and_of_processed_logprobs(tmp_path):
    lora = write_adapter(tmp_path, TINY / "ouro", rank=18)
    with LLM(TINY / "ouro", logprobs_mode="processed_logprobs") as llm:
        output = run(
            llm, TEXT[:50], greedy(temperature=0.7, top_p=0.9, noise_key=0), lora_request=lora
        )
    assert digest(output) == "d2e483b3143a8680 63b07cefdeba6d74"


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.full
def test_the_bits_of_each_quantised_format(name):
    assert product_digest(name) == product_digest(name, times=3) == recorded_products()[name]
