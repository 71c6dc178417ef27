"""Written for release 0.2.0, which printed `program.txt` with `tiny/ouro` as its argument."""

import argparse
import sys

import numpy as np

from samebits import LLM, EngineArgs, PoolingParams, TextPrompt, TokensPrompt
from samebits.inputs import TextPrompt as SamePrompt
from samebits.sampling_params import SamplingParams, StructuredOutputsParams

assert SamePrompt is TextPrompt


def show(output):
    print(output.num_cached_tokens, list(output.prompt_token_ids))
    for choice in output.outputs:
        print(ascii(choice.text), list(choice.token_ids), choice.finish_reason, choice.finished())
        print(ascii(choice.message), choice.sampling_mask and choice.sampling_mask.token_ids)
        print([x[token].logprob.hex() for token, x in zip(choice.token_ids, choice.logprobs)])  # noqa: B905


def sampled(**fields):
    return SamplingParams(**{"max_tokens": 6, "seed": 3, "logprobs": 0} | fields)


parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
flags = ["--model", sys.argv[1], "--logprobs-mode", "processed_logprobs", "--return-sampling-mask"]
arguments = EngineArgs.from_cli_args(parser.parse_args([*flags, "--enforce-eager"]))

with LLM(**vars(arguments)) as llm:
    tokens = llm.get_tokenizer().encode("Two and two")
    prompts = [TextPrompt(prompt="Once upon a time"), TokensPrompt(prompt_token_ids=tokens)]
    for output in llm.generate(prompts, sampled(n=2, top_k=4, bad_words=["a"]), use_tqdm=False):
        show(output)
    grammar = StructuredOutputsParams(grammar='root ::= "yes" | "no"')
    show(*llm.generate("Well?", sampled(structured_outputs=grammar).clone(), use_tqdm=False))

    tools = [{"type": "function", "function": {"name": "get_time"}}]
    question = [{"role": "user", "content": "When?"}]
    options = {"tools": tools, "tool_choice": tools[0], "use_tqdm": False}
    show(*llm.chat(question, sampled(max_tokens=80, logprobs=0, top_k=2), **options))

    [embedded] = llm.embed("Bees make honey", PoolingParams(dimensions=4), use_tqdm=False)
    [scored] = llm.score("Bees", ["honey"], use_tqdm=False)
    print(embedded.outputs.embedding, scored.outputs.score)

    before = llm.fingerprint
    llm.update_weights({"model.norm.weight": np.ones(64, np.float32)})
    llm.sleep()
    llm.wake_up()
    llm.reset_prefix_cache()
    [output] = llm.generate("Once upon a time", sampled(temperature=0), use_tqdm=False)
    show(output)
    print(
        before != llm.fingerprint == output.fingerprint, llm.llm_engine.model_config.max_model_len
    )

# Requests without a seed, under the engine's.
with LLM(sys.argv[1], seed=7) as llm:
    unseeded = SamplingParams(max_tokens=6, logprobs=0)
    for output in llm.generate(["one", "two", "one"], unseeded, use_tqdm=False):
        show(output)
