"""The library inside Ray's own workers."""

import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPT = """
import ray, ray_data, sys
from samebits import LLM, AsyncLLM, SamplingParams

@ray.remote
class Sampler:
    def __init__(self, model):
        self.engine = AsyncLLM(model, threads=1)

    async def sample(self, seed):
        params = SamplingParams(seed=seed, logprobs=0)
        return [x async for x in self.engine.generate("Hi", params, str(seed))][-1].outputs

paths = {"PYTHONPATH": ":".join(sys.path)}
ray.init(num_cpus=3, include_dashboard=False, runtime_env={"env_vars": paths})
ray_data.main(sys.argv[1])
sampler = Sampler.remote(sys.argv[1])
params = [SamplingParams(seed=seed, logprobs=0) for seed in range(4)]
alone = LLM(sys.argv[1]).generate(["Hi"] * 4, params)
assert ray.get([sampler.sample.remote(seed) for seed in range(4)]) == [x.outputs for x in alone]
print("So have an actor's")
"""


def test_ray_data_and_an_actor_give_the_bits_of_one_llm(namespace, plain):
    command = [sys.executable, "-c", SCRIPT, plain]
    result = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True, timeout=600)
    assert "32 answers have the bits" in result.stdout, result.stderr
    assert "So have an actor's" in result.stdout, result.stderr
