"""Models whose experts and tables stay on disk, against the same models in memory."""

import os
import re
from collections import Counter

import pytest
from support.driving import answer, drain, greedy, ids, least_bytes, random_tokens, run
from support.families import save_family
from support.low_bit import write_experts_model
from support.marks import full_except

from samebits import LLM
from samebits.backends.cpu import paging
from samebits.loading import cache_size, residence
from samebits.util import host
from samebits.util.checked_file import CheckedFile

PROMPTS, PARAMS = (
    [random_tokens(9 + 20 * seed, seed) for seed in range(3)],
    greedy(8, prompt_logprobs=1),
)


def outcome(llm):
    for number, prompt in enumerate(PROMPTS):
        llm.engine.add_request(str(number), ids(prompt), PARAMS)
    outputs, _ = drain(llm.engine)
    return llm.fingerprint, [answer(outputs[name]) for name in sorted(outputs)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"num_experts": 16, "moe_intermediate_size": 200}
    return save_family(tmp_path_factory.mktemp("experts"), "qwen3_moe", **sizes)


@pytest.fixture
def paged(tmp_path):
    def load(model, times=1.0, **options):
        budget = int(times * least_bytes(model, **options))
        return LLM(
            model, weights_memory_bytes=budget, prepared_dir=str(tmp_path / "kept"), **options
        )

    return load


def pager_of(llm):
    return llm.engine.parts.weights.backend.pager


@pytest.mark.parametrize("options", [{}, {"quantization": "int4", "max_num_batched_tokens": 7}])
@pytest.mark.parametrize("times", [1, 2])
def test_the_bits_are_those_of_the_resident_model(model, paged, times, options):
    llm, resident = paged(model, times, **options), LLM(model, **options)
    pager, at_start = pager_of(llm), pager_of(llm).reads
    assert outcome(llm) == outcome(resident) and pager.reads > at_start
    assert all(len(pages.slots) < 16 for pages in pager.matrices)
    backend = llm.engine.parts.weights.backend
    assert backend.claimed_bytes <= llm.engine.config.weights_memory_bytes


@pytest.mark.parametrize(
    "family", full_except(["gpt_oss", "gemma4_experts", "lfm2_moe"], "gpt_oss")
)
def test_other_families(family, tmp_path, paged):
    model = save_family(tmp_path / "model", family, hidden_size=256)
    llm = paged(model, dtype="float32")
    assert pager_of(llm).matrices and outcome(llm) == outcome(LLM(model, dtype="float32"))


def test_experts_of_mixed_types(tmp_path, paged):
    model = write_experts_model(tmp_path / "a.gguf", "Q2_K", ffn_up_exps="IQ2_XS")
    llm = paged(model, 1.3)
    assert len(pager_of(llm).matrices) == 6 and outcome(llm) == outcome(LLM(model))


def test_a_step_reads_each_expert_at_most_once_and_none_that_has_a_slot(model, paged, monkeypatch):
    llm, reads, read = paged(model, 3, max_num_batched_tokens=100), Counter(), CheckedFile.read

    def counted(self, extent, nth, buffer):
        reads[extent.offset, nth] += 1
        return read(self, extent, nth, buffer)

    monkeypatch.setattr(CheckedFile, "read", counted)
    run(llm, random_tokens(90), greedy(1, prompt_logprobs=0))
    slots = sum(len(pages.slots) for pages in pager_of(llm).matrices)
    assert len(reads) > slots and set(reads.values()) == {1}
    run(llm, [7], greedy(1))
    reads.clear()
    run(llm, [7], greedy(1))
    assert not reads


def test_a_model_that_does_not_fit_is_paged_by_itself_and_says_so(
    model, tmp_path, monkeypatch, caplog
):
    expected, room = outcome(LLM(model)), 1 << 20
    monkeypatch.setattr(residence, "LEAST_ROOM", room)
    monkeypatch.setattr(cache_size, "WORKING_MEMORY", room)
    free = room + 3 * least_bytes(model)
    monkeypatch.setattr(host, "free_memory", lambda: free)
    assert outcome(LLM(model, prepared_dir=str(tmp_path))) == expected
    assert len(re.findall(r"\d+% of its experts stay on disk.* tokens a second", caplog.text)) == 1


def test_a_large_table_is_read_by_its_rows(tmp_path, paged, monkeypatch):
    monkeypatch.setattr(paging, "TABLE_BYTES", 256 << 10)
    model = save_family(
        tmp_path / "model", "qwen3_moe", vocab_size=20_000, tie_word_embeddings=False
    )
    llm, resident = paged(model), LLM(model)
    table = llm.engine.parts.executor.runner.model.embedding.rows_on_disk
    for prompt, units in (([5, 6], 1), (range(0, 20_000, 401), 0)):
        assert answer(run(llm, list(prompt), greedy(1))) == answer(
            run(resident, list(prompt), greedy(1))
        )
        assert len(table.mapped_units) == units


def test_a_damaged_expert_fails_its_step_and_the_next_start_mends_the_file(model, paged, tmp_path):
    extent, [path] = pager_of(paged(model)).matrices[-1]._extent, (tmp_path / "kept").iterdir()
    path.chmod(0o600)
    llm = paged(model)
    status = path.stat()
    with path.open("r+b") as file:  # as a disk's decay would, it leaves the file's time alone
        file.seek(extent.offset)
        file.write(bytes(extent.size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(OSError, match="fail their checksum"):
        llm.generate(ids(PROMPTS[2]), PARAMS)
    assert outcome(paged(model)) == outcome(LLM(model))


def test_sleep_works_and_updates_are_refused(model, paged):
    expected = outcome(llm := paged(model, 2))
    llm.sleep(2)
    llm.wake_up()
    assert outcome(llm) == expected
    with pytest.raises(ValueError, match="stays partly on disk"):
        llm.update_weights(model)
    with pytest.raises(ValueError, match='"quantized" has no room'):
        paged(model, speculative_config={"method": "quantized"})
