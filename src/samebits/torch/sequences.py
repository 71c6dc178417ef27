"""Checks what a policy is asked to score."""

from dataclasses import dataclass
from typing import Any

from ..intake.checked import ModelInfo
from ..refusals import NEEDS_EVERY_LOOP
from ..util import checks
from ..util.errors import naming


@dataclass(frozen=True, kw_only=True)
class Scored:
    inputs: list[int]  # all tokens but the last
    depths: list[int]  # each input's loops
    targets: list[int]  # what the last inputs predict
    masks: list[list[int]]  # each target's sampling mask

    @property
    def prompt(self) -> list[int]:
        return self.inputs[: len(self.inputs) - len(self.targets) + 1]


def check_sequences(
    info: ModelInfo, sequences: Any, lengths: Any, masks: Any, exit_loops: Any
) -> list[Scored]:
    sequences = checks.items("the sequences", sequences)
    named = {"completion_lengths": lengths, "sampling_masks": masks, "exit_loops": exit_loops}
    columns = []
    for name, given in named.items():
        columns.append([None] * len(sequences) if given is None else checks.items(name, given))
        if len(columns[-1]) != len(sequences):
            raise ValueError(
                f"{name} has {len(columns[-1])} entries for {len(sequences)} sequences"
            )
    scored = []
    for index, arguments in enumerate(zip(sequences, *columns, strict=True)):
        with naming("sequence", index):
            scored.append(_check(info, *map(_plain, arguments)))
    return scored


def _check(info: ModelInfo, tokens: Any, length: Any, masks: Any, exit_loops: Any) -> Scored:
    """Check one sequence. Its masks and depths belong to its last tokens, as a completion's do."""
    tokens = checks.token_ids("the sequence", tokens, info.vocab)
    most = checks.integer("its length", len(tokens), 1, info.max_model_len) - 1
    length = checks.integer("its completion length", most if length is None else length, 0, most)
    masks = checks.items("its sampling mask", getattr(masks, "token_ids", masks) or [])
    depths = checks.items("its exit_loops", exit_loops or [])
    checks.integer("the length of its sampling mask", len(masks), 0, most)
    checks.integer("the length of its exit_loops", len(depths), 0, most)
    depths = [checks.integer("each of exit_loops", x, 1, info.num_loops) for x in depths]
    if info.traits.has_looped_state and min(depths, default=info.num_loops) < info.num_loops:
        raise ValueError(f"exit_loops must all be {info.num_loops}, since {NEEDS_EVERY_LOOP}")
    masks = [checks.token_ids("its sampling mask", _plain(x), info.vocab) for x in masks]
    masks = [[]] * (len(tokens) - len(masks)) + masks
    for position, (token, mask) in enumerate(zip(tokens, masks, strict=True)):
        if mask and token not in mask:
            raise ValueError(f"the token at position {position} is not in its sampling mask")
    first = len(tokens) - length
    return Scored(
        inputs=tokens[:-1],
        depths=[info.num_loops] * (most - len(depths)) + depths,
        targets=tokens[first:],
        masks=masks[first:],
    )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
