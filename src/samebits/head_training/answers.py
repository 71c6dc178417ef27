"""Has a model answer prompts, and stores each answer with the rows that a head learns from."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import safetensors.torch
import torch
from tqdm import tqdm

from ..backends.batch import TOKENS, Batch
from ..backends.shapes import trace_stage
from ..engine.core import Engine
from ..execution.executor import Computed
from ..execution.reading import HEAD_ROWS
from ..execution.runner import Runner
from ..intake.checked import CheckedRequest
from ..layers.taps import Taps
from ..outputs import PoolingRequestOutput
from .workspace import replacing

OPEN_REQUESTS = 64


class Answer(NamedTuple):
    tokens: torch.Tensor  # the prompt's and the answer's. The last has no rows.
    tapped: torch.Tensor  # the inputs of the tapped layers
    hidden: torch.Tensor  # the rows that the logits are made of, only for the answer's tokens

    @property
    def prompt_length(self) -> int:
        return len(self.tapped) - len(self.hidden)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls(**safetensors.torch.load_file(path))
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}); delete it, and run again") from None

    def write(self, path: Path) -> None:
        with replacing(path) as partial:
            partial.write_bytes(safetensors.torch.save(self._asdict()))


def record_answers(
    engine: Engine, layers: tuple[int, ...], requests: dict[Path, CheckedRequest]
) -> None:
    """Answer each request whose file does not exist yet. The engine must have no prefix cache."""
    runner, waiting = engine.parts.executor.runner, [x for x in requests if not x.exists()][::-1]
    widths = (len(layers) * runner.trace.hidden, runner.trace.hidden)
    rows: dict[str, list[torch.Tensor]] = {}  # each position's, with both taps side by side

    def observe(landed: list[Computed]) -> None:
        for span, _, tapped in landed:
            both = np.hstack(list(map(runner.backend.download, tapped, widths)))
            # After a preemption, a span repeats earlier positions.
            rows[span.seq.request_id][span.start :] = torch.from_numpy(both).bfloat16()

    engine.parts.executor.watch(Taps(layers, "hidden"), observe)
    done = len(requests) - len(waiting)
    with tqdm(desc="Answering", total=len(requests), initial=done, smoothing=0) as bar:
        while waiting or rows:
            while waiting and len(rows) < OPEN_REQUESTS:
                rows[name := str(path := waiting.pop())] = []
                engine.submit([engine.build(name, requests[path])])
            for output in engine.step_for(rows):
                assert not isinstance(output, PoolingRequestOutput)
                prompt = output.prompt_token_ids
                tokens = torch.tensor([*prompt, *output.outputs[0].token_ids])
                both = torch.stack(rows.pop(output.request_id))[: len(tokens) - 1]
                tapped, hidden = (x.contiguous() for x in both.split(list(widths), 1))
                Answer(tokens, tapped, hidden[len(prompt) :]).write(Path(output.request_id))
                bar.update()


def embedding_rows(runner: Runner, tokens: Iterable[int]) -> torch.Tensor:
    """The model's embedding of each token, however the table is stored."""
    table, ids = runner.model.embedding, np.fromiter(tokens, np.int32)
    stage = runner.backend.stage(trace_stage(lambda ops: (ops.embed(table),)), {})
    [rows] = stage(Batch(np.array([0, len(ids)], np.int32), {TOKENS: ids}))
    return torch.from_numpy(runner.backend.download(rows, table.spec.inputs))


def unembedding_rows(runner: Runner, tokens: list[int]) -> torch.Tensor:
    """Each token's row of the unembedding, read as the logits of unit vectors."""
    backend, units = runner.backend, np.eye(runner.trace.hidden, dtype=np.float32)
    pieces = [
        backend.download(runner.logits(backend.upload(some)), runner.vocab)[:, tokens]
        for some in np.split(units, range(HEAD_ROWS, len(units), HEAD_ROWS))
    ]
    return torch.from_numpy(np.vstack(pieces).T.copy())
