"""Models that see, against transformers, and under the schedules that images add."""

import shutil

import numpy as np
import pytest
import torch
from support.driving import answer, chosen_logprobs, drain, greedy, ids, run
from support.images import ID, REAL_VLM, VISION, message, picture, seeing
from tokenizers import Tokenizer
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from samebits import LLM, SamplingParams
from samebits.chat.turn import ChatTurn

each_family = pytest.mark.parametrize("family", VISION)
ONE, OTHER = picture(40, 30), picture(40, 30, seed=1)
SHAPES = [(640, 480), (300, 1000), (1, 1), (513, 513), (2500, 31), (1025, 511)]


def chat(llm, *messages, params=None, **options):
    return llm.chat(list(messages), params or greedy(), use_tqdm=False, **options)[0]


def error_against(model, output, **inputs):
    [choice], known = output.outputs, output.prompt_token_ids
    tokens = torch.tensor([known + choice.token_ids])
    with torch.no_grad():
        logprobs = model(tokens, **inputs).logits[0, :-1].log_softmax(-1)
    ours = chosen_logprobs(output.prompt_logprobs + choice.logprobs, tokens[0].tolist())
    return np.abs(logprobs.gather(1, tokens[0, 1:, None])[:, 0].numpy() - ours).max()


def open_reference(name):
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return AutoModelForImageTextToText.from_pretrained(name, **options)


TWO = pytest.param([(7, 50), (200, 190)], marks=pytest.mark.main)


@each_family
@pytest.mark.parametrize("sizes", [[(40, 30)], TWO, [(3, 2), (61, 20), (9, 9)]])
def test_logprobs_are_transformers(family, sizes, folders):
    folder, images = folders[family], [picture(*size) for size in sizes]
    prompt = seeing(family, "Look: ", *(x for image in images for x in (image, " and ")))
    with LLM(folder, kv_cache_dtype="float32", max_num_batched_tokens=16) as llm:
        output = run(llm, prompt, greedy(12, prompt_logprobs=0))
    tokens = torch.tensor([output.prompt_token_ids + output.outputs[0].token_ids])
    if family == "idefics3":
        inputs = Idefics3ImageProcessorPil.from_pretrained(folder)([images], return_tensors="pt")
    elif family == "gemma3_vl":
        processed = Gemma3ImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
        is_image = (tokens == ID["<image_soft_token>"]).int()
        inputs = {"pixel_values": processed.pixel_values, "token_type_ids": is_image}
        assert (
            error_against(open_reference(folder), output, pixel_values=processed.pixel_values)
            > 0.01
        )
    else:
        inputs = Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
        inputs["mm_token_type_ids"] = (tokens == ID["<|image_pad|>"]).int()
    assert error_against(open_reference(folder), output, **inputs) < 1e-4


def test_gemma_3s_line_breaks_join_those_of_the_text(folders, tmp_path):
    folder = shutil.copytree(folders["gemma3_vl"], tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["\n" * count for count in range(2, 6)])
    tokenizer.save(str(folder / "tokenizer.json"))
    prompt = seeing("gemma3_vl", "user\n", ONE, OTHER, "\n", ONE, "\nWhat?")
    whole = f"\n\n<start_of_image>{'<image_soft_token>' * 9}<end_of_image>\n\n"
    expected = tokenizer.encode(prompt["prompt"].replace("<start_of_image>", whole))
    assert {"\n" * 3, "\n" * 4, "\n" * 5} < set(expected.tokens)
    assert run(LLM(folder), prompt, greedy(1)).prompt_token_ids == expected.ids


def test_no_chunk_ends_inside_an_image_of_gemma_3(folders):
    with LLM(folders["gemma3_vl"], max_num_batched_tokens=10) as llm:
        llm.engine.add_request("a", seeing("gemma3_vl", "See", ONE), greedy(1))
        assert [step.grants["a"] for step in drain(llm.engine)[1]] == [6, 10, 2]
    with pytest.raises(ValueError, match="the model or disable_chunked_mm_input keeps"):
        run(LLM(folders["gemma3_vl"], max_num_batched_tokens=8), seeing("gemma3_vl", ONE), greedy())


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(REAL_VLM)


def processed(processor, messages, images, **options):
    for own in messages:  # the template drops a content that is a plain string
        parts = (
            message(own["content"])["content"]
            if isinstance(own["content"], str)
            else own["content"]
        )
        own["content"] = [x if x["type"] == "text" else {"type": "image"} for x in parts]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=text, images=[images], return_tensors="pt", **options)


@pytest.mark.full
def test_smolvlms_prompt_ids_and_pixels_are_its_processors(processor):
    with LLM(REAL_VLM) as llm:
        intake, tiler = llm.engine.intake, llm.engine.parts.executor.encoder._tiler
    for first, second in zip(SHAPES[::2], SHAPES[1::2], strict=True):
        images = [picture(*first), picture(*second)]
        messages = [message(images[0], "What is this?"), {"role": "assistant", "content": "Art."}]
        messages += [message("And", " this: ", images[1], "\n")]
        request = intake.check_chat(ChatTurn(messages=messages), None).request
        expected = processed(processor, messages, images)
        assert request.tokens == expected.input_ids[0].tolist()
        tiles = np.stack([tile for image in images for tile in tiler.cut(image)])
        levels = ((expected.pixel_values[0] + 1) * 127.5).round().permute(0, 2, 3, 1)
        assert (tiles == levels.numpy()).all()


@pytest.mark.full
@pytest.mark.parametrize(
    ("size", "longest"),
    [((640, 480), 512), ((150, 400), 1024)],
)
def test_smolvlms_logprobs_are_transformers(processor, size, longest):
    smaller, image = {"size": {"longest_edge": longest}}, picture(*size)
    messages = [message(image, "Describe the colours.")]
    with LLM(REAL_VLM, mm_processor_kwargs=smaller, kv_cache_dtype="float32") as llm:
        output = chat(llm, *messages, params=greedy(12, prompt_logprobs=0))
    inputs = processed(processor, messages, [image], **smaller)
    assert output.prompt_token_ids == inputs.input_ids[0].tolist()
    assert error_against(open_reference(REAL_VLM), output, pixel_values=inputs.pixel_values) < 1e-2


def tiles_encoded(llm, prompt):
    llm.engine.add_request("a", prompt, greedy())
    outputs, steps = drain(llm.engine)
    return outputs["a"], sum(step.encoded_tiles for step in steps)


@each_family
def test_two_images_of_one_size_share_only_the_text_before_them(family, folders):
    prompts = [seeing(family, "12345678", image, "What is in it?") for image in (ONE, OTHER)]
    with LLM(folders[family], block_size=4) as llm:
        first, _, second = (run(llm, x, greedy()) for x in (*prompts, prompts[1]))
        third = run(llm, seeing(family, "12345678", picture(40, 30, 2), "What is in it?"), greedy())
    with LLM(folders[family], enable_prefix_caching=False) as lone:
        assert answer(second) == answer(run(lone, prompts[1], greedy())) != answer(first)
    assert first.prompt_token_ids == third.prompt_token_ids
    assert third.num_cached_tokens == 8 < second.num_cached_tokens


@each_family
@pytest.mark.parametrize("capacity", [0, 1000])
def test_an_image_is_not_encoded_again_inside_a_hit_or_while_it_is_kept(family, capacity, folders):
    with LLM(folders[family], block_size=4, encoder_cache_size=capacity) as llm:
        cold, count = tiles_encoded(llm, seeing(family, ONE, "What is in it?"))
        warm, again = tiles_encoded(llm, seeing(family, ONE, "What is in it?"))
        _, moved = tiles_encoded(llm, seeing(family, "Elsewhere: ", ONE))
        _, salted = tiles_encoded(llm, seeing(family, ONE) | {"cache_salt": "x"})
    assert count == salted == (5 if family == "idefics3" else 1)
    assert (again, moved) == (0, 0 if capacity else count)
    assert answer(warm) == answer(cold)


@each_family
def test_a_chat_is_its_rendered_prompt_and_its_ids_can_be_given_back(family, folders):
    with LLM(folders[family]) as llm:
        output = chat(llm, message("a", ONE), {"role": "assistant", "content": "b"}, message(OTHER))
        data = {"multi_modal_data": {"image": [ONE, np.asarray(OTHER)]}}
        for prompt in ({"prompt": output.prompt}, ids(output.prompt_token_ids)):
            assert answer(run(llm, prompt | data, greedy())) == answer(output)


def test_a_placeholder_that_a_user_writes_is_no_image(folders):
    with LLM(folders["idefics3"]) as llm:
        turn = ChatTurn(messages=[message("An <image> tag: ", ONE, "<image>")])
        request = llm.engine.intake.check_chat(turn, None).request
    placeholders = [i for i, token in enumerate(request.tokens) if token == ID["<image>"]]
    assert placeholders[1:-1] == [i for x in request.tiles for i in range(x.start, x.stop)]


def test_a_template_for_parts_alone_keeps_a_string(folders):
    template = "{% for m in messages %}{% for x in m.content %}{{ x.text }}{% endfor %}{% endfor %}"
    with LLM(folders["idefics3"], chat_template=template) as llm:
        assert chat(llm, {"role": "user", "content": "Hello"}).prompt == "Hello"
        with pytest.raises(ValueError, match="does not write <image> for each image"):
            chat(llm, message(ONE))


def test_the_engines_seed_follows_the_pixels(folders):
    def seeds(*images):
        with LLM(folders["idefics3"], seed=1) as llm:
            return [run(llm, seeing("idefics3", x), SamplingParams()).seed for x in images]

    assert seeds(ONE, OTHER) == seeds(OTHER, ONE)[::-1]


@pytest.mark.parametrize(
    ("options", "prompt", "error"),
    [
        ({"limit_mm_per_prompt": {"image": 1}}, (ONE, ONE), "2 images; the limit is 1"),
        ({"language_model_only": True}, (ONE,), "takes no images"),
        ({"max_model_len": 64}, (ONE, ONE), "at least 90 in its images alone"),
        ({}, (ONE, "<image>"), "one <image> for each of its 1 images, but has 2"),
        ({}, (ONE, b"GIF8"), "image 1: the image is not a PNG"),
        ({"disable_chunked_mm_input": True, "max_num_batched_tokens": 9}, (ONE,), "at most 9"),
        ({"mm_processor_kwargs": {"crop": 1}}, (), "each key of mm_processor_kwargs"),
    ],
)
def test_refusals(folders, options, prompt, error):
    with pytest.raises(ValueError, match=error), LLM(folders["idefics3"], **options) as llm:
        run(llm, seeing("idefics3", *prompt), greedy())


def test_images_are_never_truncated(folders):
    with LLM(folders["idefics3"]) as llm, pytest.raises(ValueError, match="cannot be cut"):
        run(llm, seeing("idefics3", ONE), greedy(truncate_prompt_tokens=5))


def test_a_model_without_an_encoder_refuses_images(llm, folders, tmp_path):
    folder = shutil.copytree(folders["qwen3_5_vl"], tmp_path / "text")
    (folder / "preprocessor_config.json").unlink()
    with LLM(folder) as text_only:
        for blind in (llm, text_only):
            with pytest.raises(ValueError, match="takes no images"):
                chat(blind, message(ONE))
