"""Embeddings and heads on causal models, which take chunks, hits and preemption."""

import numpy as np
import pytest
from support.checkpoints import LOOPED
from support.driving import answer, drain, granted, greedy, ids, random_tokens, run
from support.families import CONFIGS
from support.pooling import reference_rows, save_with_head

from samebits import LLM, PoolingParams

TOKENS = random_tokens(45)
EXACT = {"kv_cache_dtype": "float32", "block_size": 4}
EMBED, RAW = PoolingParams(task="embed"), PoolingParams(use_activation=False)
MEAN = {"pooler_config": {"pooling_type": "MEAN"}}


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "qwen3_moe", "qwen3_5", "lfm2"])
def test_embeddings_are_transformers(family, folders):
    expected = reference_rows(folders[family], TOKENS)
    for options, row in (({}, expected[-1]), (MEAN, expected.mean(0))):
        with LLM(folders[family], **EXACT, **options) as llm:
            assert abs(run(llm, TOKENS, RAW).outputs.data - row).max() < 1e-4


@pytest.mark.parametrize("family", ["llama", *LOOPED, *CONFIGS])
def test_a_mean_in_chunks_is_the_mean_of_the_rows_of_one_step(family, folders):
    with LLM(folders[family], runner="pooling") as llm:
        rows = run(llm, TOKENS, PoolingParams(task="token_embed", use_activation=False))
    expected = rows.outputs.data.astype(np.float64).cumsum(0)[-1] / len(TOKENS)
    with LLM(folders[family], max_num_batched_tokens=7, **MEAN) as llm:
        llm.engine.add_request("a", ids(TOKENS), RAW)
        outputs, steps = drain(llm.engine)
    assert len(steps) == 7 and outputs["a"].outputs.embedding == expected.astype("f").tolist()


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mixtral", "qwen3_next"])
@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
def test_heads_are_transformers_and_pass_over_padding(family, head, tmp_path):
    folder = save_with_head(tmp_path, family, head, num_labels=3, pad_token_id=0)
    tokens = [*TOKENS, 0, 0]
    with LLM(folder, **EXACT, max_num_batched_tokens=23) as llm:
        [output] = llm.reward(ids(tokens), use_tqdm=False)
        with pytest.raises(ValueError, match="can only classify"):
            llm.generate("a")
    expected = reference_rows(folder, tokens, head).reshape(-1, 3)
    assert output.outputs.data.shape == expected.shape
    assert abs(output.outputs.data - expected).max() < 1e-4


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        ("regression", lambda x: x),
        ("multi_label_classification", lambda x: 1 / (1 + np.exp(-x))),
        (None, lambda x: np.exp(x) / np.exp(x).sum()),
    ],
)
def test_probabilities_follow_the_problem_type(problem, expected, tmp_path):
    save_with_head(tmp_path, "gpt2", "ForSequenceClassification", problem_type=problem)
    with LLM(tmp_path) as llm:
        [output], logits = llm.classify(ids(TOKENS), use_tqdm=False), run(llm, TOKENS, RAW)
    assert output.outputs.probs == pytest.approx(expected(logits.outputs.data), abs=1e-6)


@pytest.mark.parametrize(("options", "hit"), [({}, 44), (MEAN, 0)])
def test_the_last_row_takes_a_hit_and_a_mean_cannot(tiny, options, hit):
    with LLM(tiny, **EXACT, **options) as llm:
        cold, warm = (run(llm, TOKENS, EMBED) for _ in range(2))
        assert run(llm, [*TOKENS, 9], greedy()).num_cached_tokens == 44
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, hit)
    assert cold.outputs == warm.outputs


@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_a_mean_survives_preemption_beside_generation(tiny, mode):
    with LLM(tiny, **MEAN) as lone:
        expected = [answer(run(lone, TOKENS, EMBED)), answer(run(lone, [9, 8], greedy()))]
    options = {"scheduling_policy": "priority", "max_num_seqs": 1, "max_num_batched_tokens": 7}
    with LLM(tiny, **MEAN, **options, preemption_mode=mode, enable_prefix_caching=False) as llm:
        llm.engine.add_request("mean", ids(TOKENS), EMBED, 1)
        llm.engine.step(), llm.engine.step()
        llm.engine.add_request("urgent", ids([9, 8]), greedy(), 0)
        outputs, steps = drain(llm.engine)
    assert steps[0].preempted == ["mean"]
    assert granted(steps, "mean") == (45 if mode == "recompute" else 31)
    assert [answer(outputs["mean"]), answer(outputs["urgent"])] == expected


def test_a_body_with_no_head_embeds(tmp_path):
    folder = save_with_head(tmp_path, "mistral_windowed")
    with LLM(folder, **EXACT, max_model_len=45) as llm:  # an input may fill the context
        found = run(llm, TOKENS, RAW).outputs.data
        with pytest.raises(ValueError, match="can only embed"):
            llm.generate("a")
    assert abs(found - reference_rows(folder, TOKENS)[-1]).max() < 1e-4
