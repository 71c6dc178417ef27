"""Images in chat requests, against the library."""

import numpy as np
import pytest
from support.driving import greedy
from support.images import message, picture
from support.serving import Server

from samebits import LLM


@pytest.fixture(scope="module")
def seer(folders):
    with Server(folders["idefics3"]) as server, LLM(folders["idefics3"]) as llm:
        yield server, llm


def test_images_in_chat(seer):
    server, llm = seer
    messages = [message("Compare", picture(30, 20), picture(9, 40))]
    [expected] = llm.chat(messages, greedy(logprobs=0))
    reply = server.chat(messages, max_tokens=8, ignore_eos=True, logprobs=True)
    assert sum(x.logprob for x in reply.choices[0].logprobs.content) == pytest.approx(
        expected.outputs[0].cumulative_logprob, rel=1e-15
    )
    assert server.metric("encoded_tiles_total") == 8
    assert server.json("/tokenize", {"messages": messages})["tokens"] == expected.prompt_token_ids

    body = {"messages": messages, "add_generation_prompt": True}
    prompt = {
        "prompt": expected.prompt,
        "multi_modal_data": {"image": [picture(30, 20), picture(9, 40)]},
    }
    [found], [embedded] = server.json("/v1/embeddings", body)["data"], llm.embed(prompt)
    assert np.array_equal(found["embedding"], embedded.outputs.data)


def test_the_server_neither_fetches_nor_reads(seer, tmp_path):
    server, _ = seer
    picture(9, 9).save(path := tmp_path / "a.png")
    for url in (f"{server.url}/health", path.as_uri(), str(path)):
        content = [{"type": "image_url", "image_url": {"url": url}}]
        body = {"messages": [{"role": "user", "content": content}]}
        status, _, text = server.fetch("/v1/chat/completions", body)
        assert status == 400 and "must be a data: URL" in text


def test_a_rendered_chat_with_images_generates_as_the_chat_does(seer):
    server, llm = seer
    messages = [message("Compare", picture(30, 20), picture(9, 40))]
    [expected] = llm.chat(messages, greedy())
    rendered = server.json("/v1/chat/completions/render", {"messages": messages})
    assert rendered["token_ids"] == expected.prompt_token_ids
    sampling = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
    reply = server.json("/inference/v1/generate", rendered | {"sampling_params": sampling})
    assert reply["choices"][0]["token_ids"] == expected.outputs[0].token_ids
