"""Where the server listens, and what its health says from its start to its end."""

import json
import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import trustme
from support.checkpoints import write_model
from support.commands import samebits
from support.serving import Server, wait_for

LENGTH = 100_000
BODY = {"prompt": "hi", "max_tokens": 2, "ignore_eos": True}


def health(server):
    status, _, text = server.fetch("/health")
    return status, json.loads(text)["status"]


def test_the_port_opens_at_once_and_health_follows_the_server(tmp_path):
    config = write_model(tmp_path, max_position_embeddings=LENGTH) / "config.json"
    config.rename(kept := tmp_path / "kept")
    os.mkfifo(config)  # reading it lasts until somebody writes
    with Server(tmp_path, until="Listening") as server, ThreadPoolExecutor(1) as pool:
        early = pool.submit(server.json, "/v1/completions", BODY)
        assert health(server) == (503, "loading") and not early.done()
        with config.open("w") as pipe:
            pipe.write(kept.replace(config).read_text())
        assert early.result()["usage"]["completion_tokens"] == 2
        assert health(server) == (200, "ready")
        wait_for(lambda: "route=/v1/completions status=200 model=m" in server.log)
        with server.send("/v1/completions", BODY | {"max_tokens": LENGTH - 9}):
            wait_for(lambda: server.metric("num_requests_running"))
            server.process.terminate()
            wait_for(lambda: health(server) == (503, "draining"))
            assert server.fetch("/v1/completions", BODY)[0] == 503
        assert server.process.wait(60) == 0


@pytest.mark.full
def test_tls_with_client_certificates(tiny, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own")
    authority.configure_trust(trusting)
    flags = ["--ssl-certfile", tmp_path / "own", "--ssl-ca-certs", tmp_path / "ca"]
    with Server(tiny, *flags, "--ssl-cert-reqs", 2) as server:
        assert server.url.startswith("https://")
        with pytest.raises(httpx2.TransportError):
            httpx2.get(f"{server.url}/health", verify=trusting)
        authority.issue_cert("client.example").configure_cert(trusting)
        assert httpx2.post(f"{server.url}/v1/completions", json=BODY, verify=trusting).is_success
    result = samebits("serve", tiny, "--port", 0, "--ssl-certfile", tmp_path / "ca")
    assert result.returncode == 1 and f"cannot set up TLS from {tmp_path / 'ca'}" in result.stderr


@pytest.mark.full
def test_a_unix_socket_replaces_a_dead_one_but_not_a_live_one(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind("s")
    with Server(tiny, "--uds", "s"):
        assert "cannot listen on s" in samebits("serve", tiny, "--uds", "s").stderr
        with httpx2.Client(transport=httpx2.HTTPTransport(uds="s")) as client:
            assert client.post("http://localhost/v1/completions", json=BODY).is_success
    assert not os.path.exists("s")
