"""Plants faults in a copy of the source, one at a time, and checks that tests catch each:

    make faults

The goldens are left out, so that other tests must do the catching.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str  # those that should catch it


KERNELS = "backends/cpu/kernels"
FAULTS = {
    "a deep sum forgets its earlier runs": Fault(
        f"{KERNELS}/matmul.py", "k > 0,", "False,", "tests/ops/test_linear.py"
    ),
    "a long context's last bit depends on the tile": Fault(
        f"{KERNELS}/attention.py",
        "/ splat(total))",
        "/ splat(total * np.float32(1 + 2.0**-23 * (tile[SEES_TO] > 192 and row > top))))",
        "tests/promise/test_schedules.py::test_nor_that_of_a_wide_model_on_long_prompts",
    ),
    "an indexer's ties go to the highest positions": Fault(
        f"{KERNELS}/indexer.py",
        "(merits[i] == least and ties > 0)",
        "(merits[i] == least and ties >= _count_from(merits + i, count - i, least) - "
        "_count_from(merits + i, count - i, least + 1))",
        "tests/ops/test_entries.py::test_ties_go_to_the_lowest_positions",
    ),
    "a two-way prompt's blocks serve a longer prompt": Fault(
        "scheduling/cache/keys.py",
        " + prompt.tobytes()",
        "",
        "tests/models/test_two_way_prompts.py",
    ),
    "a chunk's n-grams forget the tokens before it": Fault(
        "execution/flight.py",
        "*flight.earlier, ",
        "",
        "tests/models/test_released_forms.py::test_ngrams_start_again_after_an_end_token",
    ),
    "an image of Gemma 3 is causal": Fault(
        "models/gemma.py",
        "has_two_way_runs=self.has_two_way_images",
        "has_two_way_runs=False",
        "tests/images/test_models.py::test_logprobs_are_transformers",
    ),
    "weights are packed again from the wrong places": Fault(
        f"{KERNELS}/packed.py",
        "sources, step=16",
        "sources, step=1",
        "tests/backends/cpu/test_forms.py",
    ),
    "text that could wait misses a stop token": Fault(
        "engine/generating_choice.py",
        "and token not in self.request.checked.stop_ids",
        "",
        "tests/text/test_stream.py::test_stop_token_ids",
    ),
    "a fork draws other noise for a longer prompt": Fault(
        "journal/reruns.py",
        ', "noise_offset": step.noise_offset',
        "",
        "tests/journal/test_commands.py",
    ),
    "a replay compares no logprobs": Fault(
        "episodes/replay.py", "if bits or prompt", "if prompt", "tests/journal/test_commands.py"
    ),
    "a turn shares no chunks with the one before": Fault(
        "journal/chunks.py",
        "for chunk in _chunks(part)]",
        "for chunk in [part]]",
        "tests/journal/test_recording.py",
    ),
    "a record keeps an API key": Fault(
        "journal/recorder.py", "redacted(step, keys)", "step", "tests/server/test_recording.py"
    ),
    "items that differ share an id": Fault(
        "server/api/responses/events.py",
        "(block.id, self._settings)",
        "block.id",
        "tests/server/test_stored.py",
    ),
    "a convolution forgets the rows before its span": Fault(
        f"{KERNELS}/recurrent.py",
        "elif slots_in[row] == NO_STATE:",
        "elif True:",
        "tests/ops/test_recurrent.py",
    ),
    "commit adopts the state after a rejected draft": Fault(
        "scheduling/cache/states.py",
        "slots.fresh.pop(position)\n",
        "slots.fresh.pop(max(slots.fresh))\n",
        "tests/models/test_hybrids.py",
    ),
    "a team shares more than all its spans do": Fault(
        f"{KERNELS}/tiling.py",
        "min(shared, lengths[other])",
        "shared",
        "tests/backends/cpu/test_tiling.py",
    ),
    "a team mixes its prefix twice": Fault(
        f"{KERNELS}/attention.py",
        "max(bottom[SEES_FROM], team.shared)",
        "max(bottom[SEES_FROM], 0)",
        "tests/ops/test_attend.py::test_rows_that_share_a_prefix_get_the_bits_that_they_get_alone",
    ),
    "a tile runs past its span": Fault(
        f"{KERNELS}/tiling.py",
        "min(stop - top,",
        "min(rows - top,",
        "tests/ops/test_attend.py",
    ),
    "padding reaches a quantised scale": Fault(
        f"{KERNELS}/quantized.py",
        "if width - k < BLOCK:",
        "if width - k < 0:",
        "tests/ops/test_linear.py",
    ),
    "attention's scratch memory fits only the last layer": Fault(
        "backends/cpu/ops.py",
        "max(self.scratch_per_position, needed)",
        "needed",
        "tests/backends/cpu/test_workspace.py",
    ),
    "past a GPU's first split, a row sees the next one": Fault(
        "backends/cuda/kernels/attention.py",
        "seen[None, :] <= own_last[:, None]",
        "seen[None, :] <= own_last[:, None] + (own_last[:, None] >= SPLIT)",
        "tests/ops/test_attend.py::test_attend",
    ),
    "a key ignores depths": Fault(
        "scheduling/cache/keys.py",
        " + depths[block].tobytes()",
        "",
        "tests/models/test_features.py",
    ),
    "a key ignores pixels": Fault(
        "scheduling/cache/keys.py", " + digest", "", "tests/scheduling/test_images.py"
    ),
    "a key ignores its parent": Fault(
        "scheduling/cache/keys.py",
        "sha256(parent + ",
        "sha256(",
        "tests/scheduling/test_scheduler.py",
    ),
    "an evicted block stays in the index": Fault(
        "scheduling/cache/pool.py",
        "            self.unpublish(block)\n        self.holders",
        "        self.holders",
        "tests/scheduling/test_scheduler.py",
    ),
    "a snapshot's last block is not restored": Fault(
        "storage/snapshots.py",
        "[stop - count : stop], saved[-count:]",
        "[stop - count : stop - 1], saved[-count:-1]",
        "tests/storage/test_snapshots.py",
    ),
    "an exited token's deepest loop is left unwritten": Fault(
        "execution/runner.py",
        "range(last.stop, deepest.stop)",
        "range(last.stop, deepest.start)",
        "tests/models/test_features.py",
    ),
    "exited rows leave no gap in a span": Fault(
        "execution/flight.py",
        "if rows[-1] - rows[0] >= len(rows):",
        "if False:",
        "tests/models/test_features.py",
    ),
    "a failed step leaves its blocks published": Fault(
        "scheduling/cache/tables.py",
        "group.pool.unpublish(block)",
        "pass",
        "tests/scheduling/test_scheduler.py",
    ),
    "a draft model keeps rejected positions": Fault(
        "scheduling/scheduler.py",
        "if seq.draft_computed > seq.computed:",
        "if False:",
        "tests/execution/test_speculation.py",
    ),
    "a window's oldest block is freed a position too soon": Fault(
        "scheduling/cache/kinds.py",
        "position - self.window + 1",
        "position - self.window + 2",
        "tests/models/test_windows.py",
    ),
    "a window starts one position early": Fault(
        f"{KERNELS}/attention.py",
        "earliest, length = row_plan[SEES_FROM]",
        "earliest, length = max(row_plan[SEES_FROM] - 1, 0)",
        "tests/ops/test_attend.py",
    ),
    "experts tie to the highest id": Fault(
        f"{KERNELS}/experts.py",
        "merits[expert] > merits[best]",
        "merits[expert] >= merits[best]",
        "tests/ops/test_experts.py::test_ties_go_to_the_lowest_id",
    ),
    "an update keeps the prefix cache": Fault(
        "engine/updates.py",
        "                engine.restart_requests()\n",
        "",
        "tests/training/test_updates.py",
    ),
    "after an update, snapshots keep the old fingerprint": Fault(
        "engine/updates.py",
        "identify(identity.fingerprint,",
        "identify(engine.info.base_fingerprint,",
        "tests/training/test_updates.py",
    ),
    "the disk's identity omits RoPE's angles": Fault(
        "loading/fingerprint.py", ', "angles": angles', "", "tests/storage/test_disk.py"
    ),
    "the fingerprint omits quantization": Fault(
        "loading/fingerprint.py",
        '"quantization": config.quantization,',
        "",
        "tests/promise/test_fingerprint.py",
    ),
    "a snapshot's images are not compared": Fault(
        "storage/snapshots.py",
        "and snapshot.tiles == tile_digests(seq.tiles)",
        "",
        "tests/engine/test_resuming.py",
    ),
    "penalties ignore drafts": Fault(
        "execution/sampler.py",
        "self._edits(seq, drafts)",
        "self._edits(seq, [])",
        "tests/execution/test_speculation.py",
    ),
    "penalties ignore drafts, in the property test": Fault(
        "execution/sampler.py",
        "self._edits(seq, drafts)",
        "self._edits(seq, [])",
        "tests/promise/test_schedules.py::test_no_schedule_changes_an_answer[3-penalised drafts]",
    ),
    "the noise key ignores the prompt": Fault(
        "intake/seeds.py",
        'b"noise %d/" % high + digest',
        'b"noise %d/" % high',
        "tests/promise/test_noise.py",
    ),
    "a stop string cuts a constrained answer": Fault(
        "engine/generating_choice.py", ", stops.may_cut)", ")", "tests/engine/test_stops.py"
    ),
    "any host may call a server with no key": Fault(
        "server/access.py", "if not is_private or", "if True or", "tests/server/test_access.py"
    ),
    "an unused tensor is passed over": Fault(
        "weights/loader.py",
        "if HARMLESS.search(unused):",
        "if True:",
        "tests/checkpoints/test_other_models.py",
    ),
    "a two-way window is one too narrow": Fault(
        "layers/attention.py", 'others["window"] += 1', "pass", "tests/pooling/test_encoders.py"
    ),
    "the sides of a comparison have noise of their own": Fault(
        "comparison/side.py",
        "noise_offset=0,",
        "noise_offset=None,",
        "tests/comparison/test_compare.py",
    ),
    "an interval counts too few changes as certain": Fault(
        "comparison/intervals.py",
        "[*differences, 0, score_range, -score_range]",
        "[*differences, 0, 0, 0]",
        "tests/comparison/test_intervals.py",
    ),
    "a comparison's page takes an answer for markup": Fault(
        "comparison/page.py", "autoescape=True", "autoescape=False", "tests/comparison"
    ),
    "listed tokens are scored in the first row": Fault(
        "execution/reading.py",
        "logits[[row] * len(ids)]",
        "logits[[0] * len(ids)]",
        "tests/execution/test_scoring.py",
    ),
    "a harness's repeats share a seed": Fault(
        "lm_eval.py", "*item, repeats[item])", "*item)", "tests/harnesses/test_lm_eval.py"
    ),
    "epochs share a seed": Fault(
        "inspect_ai/provider.py", "sample.epoch)", "0)", "tests/harnesses/test_inspect.py"
    ),
    "a swapped cache outlives its weights": Fault(
        "scheduling/scheduler.py",
        "seq.scored = None, []\n            if self.swap:",
        "seq.scored = None, []\n            if False:",
        "tests/training/test_segments.py",
    ),
    "a prompt's scores mix two sets of weights": Fault(
        "engine/step.py", "choice.restart()", "pass", "tests/training/test_segments.py"
    ),
    "a cancelled request runs on": Fault(
        "async_llm.py",
        "self._engine.release(opened.job)",
        "pass",
        "tests/training/test_async_llm.py::test_cancelling_a_task_frees_its_request",
    ),
    "RLOO trains without its sampling masks": Fault(
        "trl/rloo.py",
        'inputs.get("sampling_mask")',
        "None",
        "tests/training/test_more_trainers.py",
    ),
    "a thinking budget overlooks drafts": Fault(
        "chat/thinking_budget.py",
        "self._after(self._progress, drafts))",
        "self._progress)",
        "tests/chat/test_thinking_budget.py",
    ),
    "a default template variable overrules the request's": Fault(
        "chat/turn.py",
        "{**template.defaults, **(variables or {})}",
        "{**(variables or {}), **template.defaults}",
        "tests/server/test_defaults.py",
    ),
    "a model is unloaded under its requests": Fault(
        "server/hosting/stay.py",
        "while self.handler and (self.users or not self.is_retired):",
        "while self.handler and not self.is_retired:",
        "tests/server/test_several_models.py::"
        "test_models_that_do_not_fit_together_take_turns_and_lose_no_request",
    ),
    "the log holds a path that a client chose": Fault(
        "server/observing/middleware.py",
        "self._route_of(scope)",
        'scope["path"]',
        "tests/server/test_observing.py",
    ),
    "a span starts a trace of its own": Fault(
        "server/observing/tracing.py",
        "propagate.extract(headers)",
        "None",
        "tests/server/test_observing.py",
    ),
    "removing one GGUF file removes its repository": Fault(
        "checkpoints/downloads.py",
        "repository.repo_id + own",
        "repository.repo_id",
        "tests/cli/test_downloads.py",
    ),
    "a mixed matrix ignores the order of its rows": Fault(
        "weights/reader.py",
        "stored_fields(Gathered(known), order, experts)",
        "stored_fields(Gathered(known), None, experts)",
        "tests/checkpoints/test_low_bit.py::test_mixed_rows_that_a_family_reorders",
    ),
    "every expert gets the first one's NVFP4 factor": Fault(
        "checkpoints/gguf/types.py",
        "rows * len(self.factors) // len(self)",
        "rows * 0",
        "tests/checkpoints/test_low_bit.py::test_the_factors_of_nvfp4_tensors_and_of_each_expert",
    ),
    "a prepared file is mapped unchecked": Fault(
        "loading/preparing.py",
        "file.verify(extent, range(extent.units))",
        "None",
        "tests/loading/test_mapped_weights.py::test_a_damaged_file_is_made_again",
    ),
    "a prepared file outlives a write that puts its time back": Fault(
        "loading/preparing.py",
        ", x.st_ctime_ns",
        "",
        "tests/loading/test_mapped_weights.py",
    ),
    "a paged expert keeps its slot after another has taken it": Fault(
        "backends/cpu/paging.py",
        "self._slot_of[owner] = self._owners[slot] = NONE",
        "self._owners[slot] = owner",
        "tests/loading/test_paged_weights.py::test_the_bits_are_those_of_the_resident_model",
    ),
    "an int8 cache forgets its values' scales": Fault(
        f"{KERNELS}/attention_sums.py",
        "if is_int8(values):",
        "if False:",
        "tests/promise/test_int8_cache.py",
    ),
    "an image encoder's frames are taken for its channels": Fault(
        "checkpoints/gguf/projector.py",
        "np.stack(frames, 2)",
        "np.stack(frames, 1)",
        "tests/checkpoints/test_projectors.py",
    ),
    "a head's block keeps its first state, and not its latest": Fault(
        "execution/drafting/head_cache.py",
        "row + last - backlog.start",
        "row",
        "tests/execution/test_heads.py",
    ),
    "a head's part of a snapshot is read too early": Fault(
        "storage/snapshots.py",
        "self._head.settle(seq)",
        "pass",
        "tests/execution/test_heads.py",
    ),
    "a trained head's second draft sees a position that is not known yet": Fault(
        "head_training/network.py",
        "positions[:, None].clamp(max=nth)",
        "0",
        "tests/cli/test_train_drafter.py",
    ),
    "every lane has the first heads' sinks": Fault(
        "backends/ranks/recorder.py",
        "layer.sinks[first:]",
        "layer.sinks",
        "tests/cluster/test_ranks.py::test_the_goldens_hold[gpt_oss-2 by 2]",
    ),
    "a policy makes its masks on the host": Fault(
        "torch/forward.py", "[:, None].to(place)", "[:, None]", "tests/training/test_devices.py"
    ),
    "drafts are not charged to the budget": Fault(
        "scheduling/scheduler.py",
        "plan.budget -= count",
        "pass",
        "tests/scheduling/test_scheduler.py",
    ),
}


def catcher_of(fault):
    """The first test that fails with the fault in place, or None."""
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(ROOT / "src/samebits", Path(folder, "samebits")) / fault.file
        source = path.read_text()
        if source.count(fault.right) != 1:
            raise SystemExit(f"{fault.file} no longer has {fault.right!r} exactly once")
        path.write_text(source.replace(fault.right, fault.wrong))
        command = [sys.executable, "-m", "pytest", "--exitfirst", fault.tests]
        environment = os.environ | {"PYTHONPATH": folder}
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if result.returncode < 0:
        return f"a crash in {fault.tests}"
    if result.returncode > 1:
        raise SystemExit(f"{fault.tests} did not run:\n{result.stdout}{result.stderr}")
    failed = re.search(r"^(?:FAILED|ERROR) (.+?)(?: - |$)", result.stdout, re.MULTILINE)
    return failed and failed[1]


if __name__ == "__main__":
    missed = 0
    for name, fault in FAULTS.items():
        if all(word in name for word in sys.argv[1:]):
            catcher = catcher_of(fault)
            print(f"{name}: {catcher or 'MISSED'}", flush=True)
            missed += not catcher
    sys.exit(1 if missed else 0)
