"""Drives the scheduler alone, with no model."""

from array import array

from samebits.config import EngineConfig
from samebits.scheduling.cache.states import StateGroup
from samebits.scheduling.cache.tables import BlockTables
from samebits.scheduling.plan import Limits
from samebits.scheduling.scheduler import Scheduler
from samebits.scheduling.sequence import Sequence, Tile

DEFAULTS = {
    "max_num_batched_tokens": 200,
    "max_num_seqs": 16,
    "max_model_len": 2048,
    "enable_prefix_caching": False,
    "num_blocks": 1000,
}


class Simulation:
    def __init__(self, slots=0, state_tokens=1, **options):
        self.config = config = EngineConfig(**DEFAULTS | options)
        self.states = StateGroup(slots, config.block_size, state_tokens) if slots else None
        sizes = {None: config.num_blocks}, config.block_size, config.longest_chunk
        self.encoded = set()
        self.scheduler = Scheduler(config, BlockTables(*sizes, self.states), None, self.encoded)
        self.pool = self.scheduler.tables.groups[0].pool
        self.seqs = []
        self.preemptions = 0

    def add(self, prompt, max_tokens=1000, priority=0, shared=0, prefix=0, name=None, images=()):
        """An image is its name, its first position, and the lengths of its tiles."""
        name = len(self.seqs) if name is None else name
        tokens = array("i", [10 + prefix] * shared + [20 + name] * (prompt - shared))
        longest = self.config.max_model_len
        seq = Sequence(
            request_id=str(name),
            tokens=tokens,
            depths=array("i", [1] * prompt),
            max_len=min(prompt + max_tokens, longest),
            priority=priority,
            tiles=tuple(tile for image in images for tile in tiles_of(*image)),
            cacheable=longest if self.config.enable_prefix_caching else 0,
        )
        self.seqs.append(seq)
        self.scheduler.add(seq)
        return seq

    def plan(self, limits=None):
        in_flight = sum(x.span.stop - x.span.start for x in self.seqs if x.span)
        plan = self.scheduler.schedule(
            limits
            or Limits(
                self.config.max_num_batched_tokens - in_flight,
                self.config.long_prefill_token_threshold,
            )
        )
        self.preemptions += len(plan.preempted)
        self.encoded.update(plan.tiles)
        return plan

    def land(self, span):
        self.scheduler.commit(span, [(40 + int(span.seq.request_id), 1)] if span.samples else [])
        if len(span.seq.tokens) >= span.seq.max_len:
            self.scheduler.finish(span.seq)

    def describe(self, plan):
        """Grants as "A/B/C", with P for a preempted sequence, and + for each tile encoded."""
        shown = {span.seq: span.stop - span.start for span in plan.spans}
        shown |= dict.fromkeys(plan.preempted, "P")
        return "/".join(str(shown.get(seq, 0)) for seq in self.seqs) + "+" * len(plan.tiles)

    def step(self):
        plan = self.plan()
        for span in plan.spans:
            self.land(span)
        return self.describe(plan)

    def steps(self, count):
        return " ".join(self.step() for _ in range(count))


def tiles_of(name, start, *lengths):
    image = range(start, start + sum(lengths))
    for index, length in enumerate(lengths):
        digest = f"{name}{index}".encode()
        yield Tile(start=start, grid=(1, length), digest=digest, image=image, picture=None, index=0)
        start += length


def simulate(prompts, **options):
    simulation = Simulation(**options)
    for prompt in prompts:
        simulation.add(prompt)
    return simulation
