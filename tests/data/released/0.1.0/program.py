"""Written for release 0.1.0, which printed `program.txt` with `tiny/ouro` as its argument."""

import sys

from samebits import LLM, SamplingParams, StructuredOutputsParams


def show(output):
    print(output.request_id, output.seed, output.num_cached_tokens, list(output.prompt_token_ids))
    for choice in output.outputs:
        print(ascii(choice.text), list(choice.token_ids), list(choice.exit_loops))
        print(choice.finish_reason, choice.stop_reason, choice.cumulative_logprob)
    for entries in [*(output.prompt_logprobs or [])[1:], *(output.outputs[0].logprobs or [])]:
        print([(token, x.logprob.hex(), x.rank) for token, x in entries.items()])


def sampled(**fields):
    return SamplingParams(**{"max_tokens": 6, "seed": 3, "logprobs": 1} | fields)


with LLM(sys.argv[1], block_size=4, scheduling_policy="priority") as llm:
    prompts = ["Once upon a time", {"prompt_token_ids": [7, 8, 9], "cache_salt": "a"}]
    params = [sampled(n=2, top_p=0.9, exit_threshold=0.6), sampled(top_k=5, prompt_logprobs=1)]
    for output in llm.generate(prompts, params, priority=[1, 0], use_tqdm=False):
        show(output)
    form = StructuredOutputsParams(choice=["yes", "no"])
    show(*llm.chat([{"role": "user", "content": "Well?"}], sampled(structured_outputs=form)))
    show(*llm.generate("Once upon a time", sampled(repetition_penalty=1.5, logit_bias={70: 4})))

drafts = {"method": "self", "num_speculative_tokens": 2, "adaptive": False}
schedule = {"max_num_batched_tokens": 5, "max_num_seqs": 2, "speculative_config": drafts}
with LLM(sys.argv[1], quantization="int8", num_blocks=64, max_model_len=64, **schedule) as llm:
    llm.engine.add_request("a", "In chunks", sampled(temperature=0), priority=0)
    while llm.engine.has_unfinished_requests():
        outputs, step = llm.engine.step(), llm.engine.last_step
        print(step.grants, step.lookahead, step.drafted, step.accepted, step.free_blocks)
    show(*outputs)
