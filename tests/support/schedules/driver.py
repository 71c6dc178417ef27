"""Runs one example of the property test, and compares each answer with a lone engine's.

An example is random, except for its scenario, which fixes a few options and the opening requests.
Random requests join as soon as the scenario's events have happened.
"""

import functools
import tempfile
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import strategies as st

from samebits import LLM, RequestOutput
from samebits.backends.cpu.kernels.matmul import PlainWeights

from ..driving import answer, assert_nothing_leaked, ids, least_bytes, poison_new_blocks, run
from ..families import WINDOW
from ..forms import pretend_plain_wins_from
from ..ranks import ranks
from ..training import write_adapter, write_trained
from .strategies import (
    THINK,
    answer_options,
    requests,
    schedules,
    some,
    speculations,
)


class Run:
    """Serves one example's requests, and counts what the engine had to do."""

    def __init__(self, llm, loras, versions):
        """`versions` gives the folders of the weights, of which each update takes the next."""
        self.loras, self.versions, self.weights = loras, versions, next(versions)
        self.engine, self.seen, self.step = llm.engine, Counter(), 0
        self.block_size = llm.engine.config.block_size
        self.requests, self.arrived, self.outputs, self.owed = {}, {}, {}, {}
        self.continued = {}  # each interrupted request, by the name of its continuation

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
        elif one["after"] == "recompute":  # the weights stay, so the answers must too
            self.engine.updates.update_weights(self.weights, running="continue")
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
        for name, output in fresh.items():
            self.interrupt_or_continue(name, output)
        self.step += 1
        assert self.step < 20_000, "no progress"

    def interrupt_or_continue(self, name, output):
        """Cut a rollout once it has some tokens, and then ask for the rest under the same noise."""
        if not (one := self.requests[name])["interrupted_at"]:
            return
        [choice], params = output.outputs, one["params"]
        if not output.finished and len(choice.token_ids) >= one["interrupted_at"]:
            self.engine.interrupt([name])
        elif choice.finish_reason == "abort":
            done, self.outputs[name] = list(choice.token_ids), None
            left = replace(params, max_tokens=params.max_tokens - len(done), noise_offset=len(done))
            rest = {"prompt": ids([*output.prompt_token_ids, *done]), "params": left}
            following = self.add(one | rest | {"interrupted_at": None, "after": None})
            self.continued[following] = name, done
            self.seen["continuation"] += 1

    def count(self, step, fresh):
        in_flight = self.engine.parts.executor.runner.flights
        sampled = {name: x for name, x in fresh.items() if isinstance(x, RequestOutput)}
        choices = [output.outputs[0] for output in sampled.values()]
        running = self.engine.parts.scheduler.running
        waiting = [x for x in self.engine.requests.choices if not x.tables]
        in_prefill = [x for x in running if not x.decoding]
        images = [(x.computed, tile.image) for x in running for tile in x.tiles]
        slid = [x for x in self.engine.parts.scheduler.running if -1 in x.tables.get(WINDOW, ())]
        embedding = self.engine.parts.executor.runner.model.embedding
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
            "budget spent": any(
                self.requests[name]["params"].thinking_token_budget == 3
                and list(x.outputs[0].token_ids[3:4]) == [THINK + 1]
                for name, x in sampled.items()
            ),
            "draft kept": step.accepted,
            "draft rejected": step.drafted > step.accepted,
            "decodes behind a shared prefix": any(
                a.decoding and b.decoding and a.tables[None][0] == b.tables[None][0]
                for a, b in pairwise(x for x in running if None in x.tables and x.computed > 64)
            ),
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
            "unpacked weights": isinstance(getattr(embedding, "storage", None), PlainWeights),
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
    if family == "gemma3_vl":  # a chunk must hold a whole image
        for name in ("max_num_batched_tokens", "long_prefill_token_threshold"):
            schedule[name] = schedule[name] and max(schedule[name], 9)
    drafts = scenario.drafts or data.draw(speculations(family, scale))
    if scenario.drafts:
        options.pop("kv_layout", None)
    if drafts and drafts["method"] == "quantized" and options["quantization"] == "int4":
        options["quantization"] = "int8"
    if drafts and options.get("kv_layout") != "shared":
        if name := drafts.get("model"):
            name = {"own": family, "head": f"eagle3 for {family}"}.get(name, name)
            drafts = drafts | {"model": folders[name]}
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
    schedule["record"] = data.draw(some(None, None, trace.parent / "runs"))
    workload = data.draw(
        st.lists(requests(family, scale), min_size=1, max_size=scale.most_requests)
    )
    match home := data.draw(some(*scale.homes)) if scale.homes else "copied":
        case "mapped":
            schedule |= {"map_weights": True, "prepared_dir": trace.parent / "prepared"}
        case "paged":  # such weights take no update
            least = least_bytes(folders[family], **options)
            schedule |= {"weights_memory_bytes": least, "prepared_dir": trace.parent / "prepared"}
            schedule["pack_weights"] = None
            workload = [x | {"after": None} for x in workload]
        case _ if home != "copied":
            schedule |= ranks(home) | {"threads": 1}
    loras = {
        rank: rank and write_adapter(trace.parent / f"{family} {rank}", folders[family], rank, rank)
        for rank in scale.adapters
    }

    def versions():
        while True:
            yield folders[family]
            yield write_trained(trace.parent / f"trained {family}", folders[family])

    with pytest.MonkeyPatch.context() as patch, LLM(folders[family], **options, **schedule) as llm:
        pretend_plain_wins_from(2, patch)
        poison_new_blocks(llm)
        assert llm.engine.parts.weights.ledger.is_paged == (home == "paged")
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
            first, done = served.continued.get(name, (None, None))
            if first and served.owed[first] == served.owed[name]:
                asked = [served.requests[first][x] for x in ("prompt", "params")]
                whole = run(lone, *asked, lora_request=loras[one["adapter"]]).outputs[0]
                assert [*done, *output.outputs[0].token_ids] == list(whole.token_ids)
