"""Options, and how replicas divide machines."""

import asyncio
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
from huggingface_hub import constants
from support.checkpoints import publish
from support.commands import samebits

from samebits import LLM
from samebits.cluster.messages import Update
from samebits.cluster.resources import choose_device, reservation, within_share
from samebits.cluster.run import cause_of
from samebits.config import EngineConfig
from samebits.server.options import ServerOptions
from samebits.worker.messages import Delta, Ready

GIB = 2**30


@pytest.mark.parametrize(
    ("cores", "engines", "each"),
    [([16], 2, 8), ([16], 3, 5), ([2], 3, 0.66), ([8, 8], 3, 4), ([0, 4, 32], 2, 16), ([0], 2, 1)],
)
def test_each_replica_reserves_the_most_cores_at_which_all_fit(cores, engines, each):
    nodes = [{"CPU": count} for count in cores]
    assert reservation(EngineConfig(), engines, nodes) == {"num_cpus": each}
    assert reservation(EngineConfig(threads=3), engines, nodes) == {"num_cpus": 3}


def test_auto_chooses_for_a_cluster_as_for_one_engine(caplog):
    pytest.importorskip("triton")
    nodes = [{"CPU": 2}, {"CPU": 2, "GPU": 1}]
    assert choose_device(EngineConfig(), nodes[:1]).device == "cpu" and not caplog.text
    assert choose_device(EngineConfig(), nodes).device == "cuda"


def test_memory_follows_cores(monkeypatch):
    monkeypatch.setattr("samebits.util.host.free_memory", lambda: 60 * GIB)
    node = {"CPU": 16, "memory": 64 * GIB}
    config = within_share(EngineConfig(), 4, node, weights=6 * GIB)
    assert (config.threads, config.kv_cache_memory_bytes) == (4, (16 - 6 - 0.25) * GIB / 2)
    assert within_share(EngineConfig(num_blocks=9), 0.5, node, 0) == EngineConfig(
        num_blocks=9, threads=1
    )
    with pytest.raises(ValueError, match=r"gets 4\.00 GiB .* 6\.00 GiB of weights"):
        within_share(EngineConfig(), 1, node, weights=6 * GIB)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_the_builder_reads_strings_and_settles_one_length(namespace, tiny):
    from samebits.cluster.app import build

    ngram = '{"method": "ngram", "num_speculative_tokens": 2}'
    args = {"replicas": "3", "prefill_replicas": 1, "speculative_config": ngram, "api_key": "12"}
    *_, server, _, pools = build({"model": str(tiny)} | args)._bound_deployment.init_args
    decode, prefill = (pools[role]._bound_deployment for role in ("decode", "prefill"))
    assert (decode.num_replicas, prefill.num_replicas, server.api_key) == (3, 1, ["12"])
    assert decode.init_args[1].max_model_len == prefill.init_args[1].max_model_len == 512
    assert decode.init_args[1].speculative_config.method == "ngram"

    mistakes = {
        "model must be a string": {"model": None},
        "did you mean max_model_len": {"max_model_length": 5},
        "replicas: Input should be a valid integer": {"replicas": "two"},
        "routing: Input should be .prefix. or .random.": {"routing": "fair"},
        "port is a setting of Ray Serve": {"port": 1},
        "needs prefill_replicas": {"prefill_threshold": 5},
        "at most 512": {"max_model_len": 513},
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(ValueError, match=cause):
            build({"model": str(tiny)} | mistake)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
@pytest.mark.parametrize("from_the_hub", ["model", "tokenizer"])
def test_a_later_replica_loads_the_commit_that_the_cluster_began_with(
    namespace, tiny, tmp_path, monkeypatch, from_the_hub
):
    from samebits.cluster.app import build

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    first = publish(tiny, tmp_path, "main", "{{ 'first' }}")
    args = {"model": str(tiny), "download_dir": str(tmp_path)} | {from_the_hub: "org/model"}
    model, config, *_ = build(args)._bound_deployment.init_args
    publish(tiny, tmp_path, "main", "{{ 'second' }}")
    later = LLM(model, **vars(config))
    assert later.fingerprint == LLM(first).fingerprint != LLM(**args).fingerprint


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_an_ingress_with_another_template_than_the_replicas_does_not_start(namespace, copy):
    from samebits.cluster.ingress import Ingress

    llm, config, decode = LLM(copy), EngineConfig(), mock.Mock()
    described = Ready(llm.engine.info, config), llm.fingerprint
    decode.options().remote = mock.AsyncMock(return_value=described)
    (copy / "chat_template.jinja").write_text("{{ 'edited' }}")
    starting = Ingress.__init__(mock.Mock(), copy, config, ServerOptions(), 256, {"decode": decode})
    with pytest.raises(ValueError, match="the ingress has another tokenizer, chat template"):
        asyncio.run(starting)


def test_mistakes_are_named_before_ray_starts(namespace, tmp_path):
    for count, cause in {0: "replicas: Input should be greater", 2: "has no config.json"}.items():
        result = samebits("serve", tmp_path, "--replicas", count)
        assert result.returncode == 1 and cause in result.stderr
        assert "Traceback" not in result.stderr


def test_without_ray_the_error_names_the_extra(namespace, tiny):
    script = "import sys; sys.modules['ray'] = None; from samebits.cli import main; main()"
    command = [sys.executable, "-c", script, "serve", tiny, "--port", "0", "--replicas", "2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and ".[ray]" in result.stderr


@pytest.mark.parametrize(
    "kind",
    ["ValueError", "samebits.worker.client.EngineDied", "ray.serve.exceptions.RayServeException"],
)
def test_why_a_replica_did_not_start_is_told_without_a_traceback_unless_it_is_a_bug(kind):
    report = 'Deploying failed:\nTraceback (most recent call last):\n  File "x"\n{}: the cause\n'
    assert cause_of(report.format(kind)) == "the cause"
    assert cause_of(report.format("KeyError")) == report.format("KeyError")


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_with_the_object_store_full_a_prefill_goes_on_without_its_snapshot(namespace, caplog):
    from ray.exceptions import OutOfDiskError

    from samebits.cluster.replica import _pack

    gained = {"token_ids": [5], "text": "", "exit_loops": [1], "finish_reason": None}
    delta = Delta(job="", prompt=0, choice=0, first=True, **gained)
    with mock.patch("ray.put", side_effect=OutOfDiskError("full")):
        update = asyncio.run(_pack([replace(delta, snapshot=mock.Mock())]))
    assert update == Update([delta]) and "lost (OutOfDiskError)" in caplog.text
