"""A few-shot multiple-choice evaluation, whose scores do not depend on the batch.

python examples/evaluate.py [MODEL]
"""

import sys

from samebits import LLM, SamplingParams

SHOTS = """Answer each question with one word.

Q: What is the capital of Italy?
A: Rome

Q: Which animal barks?
A: dog

"""
QUESTIONS = {  # the first choice is the right one
    "What is the capital of France?": ["Paris", "Madrid", "Oslo"],
    "Which planet do we live on?": ["Earth", "Mars", "Venus"],
    "What do bees make?": ["honey", "milk", "wool"],
}


def log_likelihoods(llm, context, choices):
    start = len(llm.get_tokenizer().encode(context))
    prompts = [f"{context} {choice}" for choice in choices]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    scores = []
    for output in outputs:
        scored = zip(output.prompt_token_ids[start:], output.prompt_logprobs[start:], strict=True)
        scores.append(sum(entries[token].logprob for token, entries in scored))
    return scores


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    right = 0
    with LLM(model) as llm:
        for question, choices in QUESTIONS.items():
            context = f"{SHOTS}Q: {question}\nA:"
            scores = log_likelihoods(llm, context, choices)  # the shots come from the cache
            right += scores[0] == max(scores)

        llm.reset_prefix_cache()  # cold and alone, the last choice gets the very same score
        assert log_likelihoods(llm, context, choices[-1:]) == scores[-1:]
        print(f"{right} of {len(QUESTIONS)} right, under the fingerprint {llm.fingerprint}")


if __name__ == "__main__":
    main(*sys.argv[1:])
