"""`samebits train-drafter`."""

import json
import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from .flags import EngineFlags, ModelName, engine_config


def train_drafter(
    model: ModelName,
    /,
    *,
    input_file: Annotated[Path, Parameter(alias="-i")],
    output: Annotated[Path, Parameter(alias="-o")],
    epochs: int = 4,
    max_tokens: int = 256,
    draft_vocab_size: int = 8192,
    keep_answers: Annotated[bool, Parameter(negative=())] = False,
    engine: EngineFlags = None,
) -> None:
    """Train an EAGLE-3 draft head on a model's own answers. The same command resumes.

    Parameters
    ----------
    input_file
        Prompts like those that you will send: JSON lines with `messages` or `prompt`, or a batch.
    output
        A new folder for the head.
    epochs
        Passes over the answers.
    max_tokens
        Most tokens in an answer.
    draft_vocab_size
        The head drafts only so many of the answers' commonest tokens, which makes it faster.
    keep_answers
        Keep the answers in the head's folder, to train on them again.
    """
    if not find_spec("torch"):
        raise ValueError('train-drafter needs PyTorch: pip install ".[torch]"')
    from ..head_training.run import Options, train_head

    options = Options(epochs, max_tokens, draft_vocab_size, keep_answers)
    positions, agreement = train_head(model, input_file, output, options, engine_config(engine))
    flag = shlex.quote(json.dumps({"method": "eagle3", "model": str(output)}))
    print(
        f"The head was trained on {positions:,} tokens. On held-out answers its likeliest token is "
        f"the model's {agreement.greedy:.0%} of the time, and the two distributions overlap by "
        f"{agreement.overlap:.0%}.\nUse it with --speculative-config {flag}"
    )
