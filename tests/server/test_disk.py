"""The disk tier behind the server."""

import pytest
from support.checkpoints import write_model
from support.serving import HI, Server


@pytest.mark.full
@pytest.mark.slow
def test_a_seeded_episode_repeats_across_a_restart_and_beside_load(tmp_path):
    """The template prints call ids, so other ids would give other answers."""
    model = write_model(tmp_path / "model", max_position_embeddings=200_000)
    (model / "chat_template.jinja").write_text("<tool_call>{{ tools }}{{ messages }}")
    schema = {
        "properties": {"a": {"enum": [1, 2, 3]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    own = {"tools": tools, "tool_choice": tools[0], "temperature": 1, "logprobs": True}

    def episode(server):
        messages, turns = list(HI), []
        for _ in range(3):
            turns.append(server.chat(messages, **own).choices[0])
            result = {
                "role": "tool",
                "tool_call_id": turns[-1].message.tool_calls[0].id,
                "content": "ok",
            }
            messages += [turns[-1].message.to_dict(), result]
        return turns

    flags = ["--seed", 1, "--kv-cache-dir", tmp_path / "kv", "--kv-cache-dir-bytes", "1G"]
    with Server(model, *flags) as server:  # SIGTERM ends it
        first = episode(server)
        assert server.metric("disk_cache_hits_total") == 0 < server.metric("disk_cache_bytes")
    with Server(model, *flags, "--max-num-batched-tokens", 32) as server:
        with server.send(
            "/v1/completions", {"prompt": [5], "max_tokens": 99_999, "ignore_eos": True}
        ):
            assert episode(server) == first
        assert server.metric("disk_cache_hits_total") > 400
