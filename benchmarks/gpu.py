"""Times the CUDA back end on dummy weights, beside cuBLAS and transformers. Needs no network.

With TRITON_INTERPRET=1 it runs the same steps on a toy, to check itself, and the figures mean
nothing.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.testing

from samebits import LLM, SamplingParams
from samebits.backends.cuda.backend import open_device
from samebits.backends.cuda.kernels import matmul
from samebits.backends.cuda.matrix import CudaMatrix
from samebits.backends.cuda.runtime import probe
from samebits.backends.cuda.runtime.device import Device
from samebits.backends.specs import BFLOAT16, MatrixSpec


class Shape(NamedTuple):
    """A model with as many key heads as query heads. If it loops, it is an Ouro."""

    name: str
    layers: int
    loops: int
    hidden: int
    inner: int
    heads: int
    vocab: int

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of a layer's weights."""
        hidden, inner = self.hidden, self.inner
        return {
            "qkv": (3 * hidden, hidden),
            "out": (hidden, hidden),
            "gate, up": (2 * inner, hidden),
            "down": (hidden, inner),
        }

    @property
    def layer_weights(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.matrices.values())

    def decode_bytes(self, context: int) -> int:
        """The weights, keys and values that one token must read."""
        layer = self.layer_weights + 2 * context * self.hidden
        return 2 * (self.layers * self.loops * layer + self.vocab * self.hidden)

    def prefill_flops(self, rows: int) -> int:
        """The operations of a prefill's matmuls.

        Without loops, prompt rows stop at the last layer's cache write.
        """
        skipped = 0 if self.loops > 1 else self.layer_weights - 3 * self.hidden**2
        return 2 * rows * (self.layers * self.loops * self.layer_weights - skipped)

    def sizes(self) -> dict[str, Any]:
        return {
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "vocab_size": self.vocab,
            "max_position_embeddings": 8192,
            "tie_word_embeddings": self.loops == 1,
        }


class Load(NamedTuple):
    prefill: int  # tokens of the one long prompt
    sequences: int  # that `generate` is given
    prompt: int  # tokens of each other prompt
    output: int
    repeats: int


SHAPES = [
    Shape("SmolLM2-1.7B", layers=24, loops=1, hidden=2048, inner=8192, heads=32, vocab=49152),
    Shape("Ouro-1.4B", layers=24, loops=4, hidden=2048, inner=5632, heads=16, vocab=49152),
]
LOAD = Load(prefill=2048, sequences=32, prompt=128, output=128, repeats=3)
TOYS = [Shape("toy", 1, 1, 16, 16, 1, 32), Shape("looped toy", 1, 2, 16, 16, 1, 32)]
TOY_LOAD = Load(prefill=4, sequences=2, prompt=2, output=2, repeats=1)


def seconds(work: Callable[[], object], repeats: int) -> float:
    """The median, after a run that compiles and records. `work` must wait for its results."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def kernel_seconds(device: Device, launch: Callable[[], object]) -> float:
    if device.interpreted:
        return seconds(launch, 1)
    return triton.testing.do_bench(launch, return_mode="median") / 1000  # empties L2 each time


def compare_matmuls(device: Device, dtype: torch.dtype, shape: Shape, load: Load) -> float:
    """Prints a table. Returns cuBLAS's FLOP/s over a layer's matmuls at the prefill's size."""
    print(f"{'matmul':<10}{'rows':>6}{'samebits µs':>14}{'cuBLAS µs':>12}{'speed':>8}")
    prefill = 0.0
    for name, (outputs, inputs) in shape.matrices.items():
        data = (torch.randn(outputs, inputs, device=device.place) / inputs**0.5).to(dtype)
        spec = MatrixSpec(outputs=len(data), inputs=data.shape[1], dtype=BFLOAT16)
        weight = CudaMatrix(device, spec, dtype, index=0)
        weight.stored.data.copy_(data)
        for rows in (1, load.sequences, load.prefill):
            x = torch.randn(rows, inputs, device=device.place).to(dtype)
            own = partial(matmul.linear, device, x, weight)
            other = partial(torch.nn.functional.linear, x, data)
            with device.active():
                torch.testing.assert_close(own(), other(), rtol=0.05, atol=0.05)
                ours, theirs = kernel_seconds(device, own), kernel_seconds(device, other)
            print(f"{name:<10}{rows:>6}{ours * 1e6:>14.1f}{theirs * 1e6:>12.1f}", end="")
            print(f"{theirs / ours:>7.2f}×")
            prefill += theirs if rows == load.prefill else 0
    return 2 * load.prefill * shape.layer_weights / prefill


def random_prompts(shape: Shape, count: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(shape.vocab, size=(count, length))


def time_samebits(shape: Shape, load: Load) -> tuple[float, float, float]:
    """Seconds for one decode step, for the long prompt, and for the whole batch."""
    family = {"model_type": "ouro", "total_ut_steps": shape.loops}
    family = family if shape.loops > 1 else {"model_type": "llama"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape.sizes() | family))
        llm = LLM(
            folder,
            device="cuda",
            load_format="dummy",
            max_model_len=2 * load.prefill,
            max_num_batched_tokens=load.prefill,
            enable_prefix_caching=False,
        )

    def generate(count: int, length: int, tokens: int) -> float:
        prompts = [{"prompt_token_ids": x} for x in random_prompts(shape, count, length).tolist()]
        params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
        return seconds(partial(llm.generate, prompts, params, use_tqdm=False), load.repeats)

    with llm:
        decoding = generate(1, load.prompt, load.output) - generate(1, load.prompt, 1)
        batch = generate(load.sequences, load.prompt, load.output)
        return decoding / (load.output - 1), generate(1, load.prefill, 1), batch


def time_transformers(device: Device, dtype: torch.dtype, shape: Shape, load: Load) -> float:
    """Time transformers' `generate`.

    It has no Ouro, so it runs a Llama with the loops unrolled, and fewer norms.
    """
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = shape.sizes() | {"num_hidden_layers": shape.layers * shape.loops}
    with device.place:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=dtype).eval()
    model.generation_config.eos_token_id = None
    prompts = torch.from_numpy(random_prompts(shape, load.sequences, load.prompt)).to(device.place)
    mask = torch.ones_like(prompts)

    def generate() -> None:
        tokens = model.generate(prompts, attention_mask=mask, max_new_tokens=load.output).cpu()
        assert tokens.shape == (load.sequences, load.prompt + load.output)

    return seconds(generate, 1)  # once, since it takes seconds


def report(name: str, tokens_a_second: float, ratio: float, of: str, target: float) -> None:
    verdict = "met" if ratio >= target else "missed"
    print(f"{name:<14}{tokens_a_second:>9.0f} tokens/s {ratio:>6.2f}× {of}", end="")
    print(f"; H100 target {target}×: {verdict}", flush=True)


def report_shape(
    device: Device, dtype: torch.dtype, shape: Shape, load: Load, bandwidth: float
) -> None:
    print(f"\n{shape.name}")
    cublas = compare_matmuls(device, dtype, shape, load)
    step, prefill, batch = time_samebits(shape, load)
    read = shape.decode_bytes(load.prompt + load.output // 2) / step
    report("decode 1", 1 / step, read / bandwidth, "memory bandwidth", 0.6)
    share = shape.prefill_flops(load.prefill) / prefill / cublas
    against = f"cuBLAS's {cublas / 1e12:.0f} TFLOP/s"
    report(f"prefill {load.prefill}", load.prefill / prefill, share, against, 0.5)
    theirs, tokens = time_transformers(device, dtype, shape, load), load.sequences * load.output
    against = f"transformers' {tokens / theirs:.0f} tokens/s"
    report(f"generate {load.sequences}", tokens / batch, theirs / batch, against, 5)


def main() -> None:
    if obstacle := probe.obstacle():
        raise SystemExit(f"The benchmark cannot run: {obstacle}")
    device = open_device(0.9)
    if device.interpreted:
        shapes, load, dtype, bandwidth = TOYS, TOY_LOAD, torch.float16, float("inf")
        print("A rehearsal in Triton's interpreter: these figures mean nothing")
    else:
        shapes, load, dtype = SHAPES, LOAD, torch.bfloat16
        bandwidth = triton.testing.get_dram_gbps() * 1e9
        print(f"{torch.cuda.get_device_name()}, {bandwidth / 1e9:.0f} GB/s at its peak")
    print(f"PyTorch {torch.__version__}, Triton {triton.__version__}")
    for shape in shapes:
        report_shape(device, dtype, shape, load, bandwidth)


if __name__ == "__main__":
    main()
