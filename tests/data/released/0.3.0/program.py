"""Written for release 0.3.0, which printed `program.txt` with `tiny/ouro` as its argument."""

import asyncio
import json
import sys

import numpy as np

from samebits import LLM, AsyncEngineArgs, AsyncLLM, SamplingParams, compare
from samebits.rollouts import rollout_lines

model = sys.argv[1]


def show(output):
    for choice in output.outputs:
        print(output.noise_key, ascii(choice.text), list(choice.token_ids), choice.finish_reason)
        print([{token: x[token].logprob.hex() for token in sorted(x)} for x in choice.logprobs])
        print([(segment.start, segment.stop) for segment in choice.segments])


def sampled(**fields):
    return SamplingParams(**{"max_tokens": 5, "logprobs": 0, "ignore_eos": True} | fields)


with LLM(model, kv_cache_dtype="int8") as llm:
    for output in llm.generate(["one", "two"], sampled(seed=3, n=2), use_tqdm=False):
        show(output)
    for params in (sampled(noise_key=7, noise_offset=2), sampled(seed=1, logprob_token_ids=[70])):
        show(*llm.generate("Once", params, use_tqdm=False))

    llm.llm_engine.add_request("a", "Hi", params := sampled(seed=4))
    llm.llm_engine.step(), llm.llm_engine.step()
    llm.update_weights({"model.norm.weight": np.ones(64, np.float32)}, running="continue")
    while llm.llm_engine.has_unfinished_requests():
        [output] = llm.llm_engine.step()
    show(output)
    print([json.loads(line)["logprobs"] for line in rollout_lines(output, params)])

items = [
    {"custom_id": x, "url": "/v1/completions", "body": {"prompt": x, "max_tokens": 5}}
    for x in "abcd"
]
found = compare(model, items, against_quantization="int4", use_tqdm=False).as_json()
print(found["items"], found["changed"])


async def main():
    with AsyncLLM.from_engine_args(AsyncEngineArgs(model=model)) as engine:
        outputs = [x async for x in engine.generate("The sea", sampled(seed=2), request_id="a")]
        show(outputs[-1])


asyncio.run(main())
