"""SmolVLM's time to the first token beside transformers in float32, and a stream's pauses."""

import argparse
import statistics
from functools import partial

import torch
from common import HERE, alternate, ratio, seconds_of
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from samebits import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "What does this chart show?"}
FIRST = SamplingParams(max_tokens=1, temperature=0)


def ours(llm, image):
    llm.reset_prefix_cache()
    content = [{"type": "image", "image": image}, QUESTION]
    [output] = llm.chat([{"role": "user", "content": content}], FIRST, use_tqdm=False)
    return output


def theirs(processor, model, image):
    messages = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    return model.generate(**inputs, max_new_tokens=1, do_sample=False)[0].tolist()


def pauses(llm, prompt):
    """A stream's pauses while the image's prompt is computed."""
    engine, steps = llm.engine, []
    llm.reset_prefix_cache()
    engine.add_request(
        "stream", "Once upon a time", SamplingParams(max_tokens=999, ignore_eos=True)
    )
    for _ in range(5):
        engine.step()
    engine.add_request("image", prompt, FIRST)
    while engine.has_request("image"):
        engine.step()
        steps.append(engine.last_step)
    engine.abort_request("stream")
    assert all("stream" in step.grants for step in steps)
    encoding = [step.seconds for step in steps if step.encoded_tiles]
    print(
        f"Beside a stream: {len(encoding)} steps with at most {max(x.encoded_tiles for x in steps)} "
        f"tile, of median {statistics.median(encoding):.2f} s and at most {max(encoding):.2f} s; "
        f"other steps, at most {max(x.seconds for x in steps if not x.encoded_tiles):.2f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    image, llm = Image.open(HERE.parent / "docs/speed.png").convert("RGB"), LLM(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    reference = partial(theirs, AutoProcessor.from_pretrained(MODEL), model)
    output = ours(llm, image)
    assert output.prompt_token_ids + output.outputs[0].token_ids == reference(image)
    print(f"An image of {image.size}, in a prompt of {len(output.prompt_token_ids)} tokens")
    contestants = {"samebits": partial(ours, llm), "transformers": reference}
    timed = {name: partial(seconds_of, run, image) for name, run in contestants.items()}
    seconds = alternate(timed, parser.parse_args().rounds)
    for name, own in seconds.items():
        lead = ratio(own, seconds["samebits"])
        print(f"{name}: {statistics.median(own):.2f} s; samebits is {lead:.2f} times as fast")
    pauses(llm, {"prompt": output.prompt, "multi_modal_data": {"image": image}})


if __name__ == "__main__":
    main()
