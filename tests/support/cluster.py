"""Ray nodes, and ways to watch and disturb the replicas behind a server."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from .driving import random_tokens
from .serving import wait_for

BIN = Path(sys.executable).parent
SAMPLED = {"temperature": 1, "seed": 7, "logprobs": 2, "return_token_ids": True, "ignore_eos": True}
EARLY_EXIT = {"exit_threshold": 0.6}


@contextlib.contextmanager
def patiently(start, *arguments, **options):
    """Ray gives its own agents a fixed time to start, which a starved machine can miss."""
    with contextlib.ExitStack() as stack:
        try:
            started = stack.enter_context(start(*arguments, **options))
        except AssertionError as error:
            if "timed out during startup" not in str(error):
                raise
            started = stack.enter_context(start(*arguments, **options))
        yield started


@contextlib.contextmanager
def ray_node(log, *flags, inside=()):
    command = [*inside, BIN / "ray", "start", "--block", "--disable-usage-stats", *flags]
    with log.open("w") as output:
        node = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        wait_for(lambda: "runtime started" in log.read_text() or node.poll() is not None, 300)
        assert node.poll() is None, log.read_text()
        yield
    finally:
        # A graceful stop is slow.
        for pid in family_of(node.pid) if node.poll() is None else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        node.wait()


def family_of(pid):
    """A process and its descendants. Ray's workers leave its process group."""
    table = subprocess.run(["ps", "-eo", "pid=,ppid="], capture_output=True, text=True).stdout
    pairs, family = [tuple(map(int, line.split())) for line in table.splitlines()], [pid]
    for member in family:
        family += [child for child, parent in pairs if parent == member]
    return family


def parent_of(pid):
    return int(subprocess.check_output(["ps", "-o", "ppid=", "-p", str(pid)]))


def samples(server):
    families = text_string_to_metric_families(server.fetch("/metrics")[2])
    return [sample for family in families for sample in family.samples]


def by_replica(server, name, role="decode"):
    """Summed over any other labels."""
    sums = {}
    for x in samples(server):
        if x.name.partition(":")[2] == name and x.labels["role"] == role:
            sums[x.labels["replica"]] = sums.get(x.labels["replica"], 0) + x.value
    return sums


def total(server, name, role="decode"):
    return sum(by_replica(server, name, role).values())


def replicas(server, role="decode"):
    """The labels of each replica that is up, by its name."""
    found = (x.labels for x in samples(server) if x.name == "samebits:replica_info")
    return {labels["replica"]: labels for labels in found if labels["role"] == role}


def wait_for_replicas(server, **counts):
    wait_for(lambda: all(len(replicas(server, role)) == n for role, n in counts.items()), 300)


@contextlib.contextmanager
def frozen(pids):
    """Stops engines. Yields a function that lets them creep on until a condition holds, so that
    a fault lands in the middle of their work however fast or loaded the machine is.
    """

    def send(number):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def creep_until(condition):
        def nudged():
            send(signal.SIGCONT)
            time.sleep(0.002)
            send(signal.SIGSTOP)
            time.sleep(0.05)
            return condition()

        wait_for(nudged)

    send(signal.SIGSTOP)
    try:
        yield creep_until
    finally:
        send(signal.SIGCONT)


def promised(response):
    """All of a response that the promise covers."""
    usage = {name: x for name, x in response["usage"].items() if name != "prompt_tokens_details"}
    return response["system_fingerprint"], response["choices"], usage


def assert_same_answers(server, alone, **extra):
    """Requests that between them use whatever state a replica keeps."""
    long, chat = random_tokens(70, seed=1), [{"role": "user", "content": "Say something. " * 4}]
    requests = [
        {"prompt": long, "n": 3, "prompt_logprobs": 1, "frequency_penalty": 0.5},
        {"prompt": [long, [5], long[:64], random_tokens(33, seed=2)], "echo": True},
        {"prompt": long, "max_tokens": 1},
        {"prompt": long, "n": 8, "allowed_token_ids": [5, 6], "stop_token_ids": [6]},
        {"prompt": long, "max_tokens": 200, "stop": ["a", "e", "z9"]},
        {"prompt": long, "structured_outputs": {"regex": "(ab|c){9}é"}},
        {"messages": chat, "logprobs": True, "top_logprobs": 2},
    ]
    for request in requests:
        path = "/v1/chat/completions" if "messages" in request else "/v1/completions"
        body = SAMPLED | {"max_tokens": 24} | extra | request
        assert promised(server.json(path, body)) == promised(alone.json(path, body)), request


class Stream:
    """A streamed completion, joined up as it arrives."""

    def __init__(self, body):
        self.body, self.ids, self.choices = body, set(), {}

    def read(self, server):
        with server.client.completions.with_streaming_response.create(
            model="m", prompt=self.body["prompt"], stream=True, extra_body=self.body
        ) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    self._add(json.loads(line[6:]))
        return self

    @property
    def begun(self):
        return len(self.choices) == self.body.get("n", 1)

    def _add(self, chunk):
        assert "error" not in chunk, chunk
        self.ids.add(chunk["id"])
        for choice in chunk["choices"]:
            whole = self.choices.setdefault(choice["index"], {})
            assert not whole.get("finish_reason")
            for name, value in (choice | choice.pop("logprobs")).items():
                if isinstance(value, list | str) and whole.get(name):
                    whole[name] += value
                elif value is not None:
                    whole[name] = value


def assert_streams_survive_a_death(server, alone, pool, hang=False, **extra):
    """The busier of two engines is killed, or with `hang` is stopped for good."""
    body = SAMPLED | {"max_tokens": 400, "presence_penalty": 0.3, "stop": ["never"]} | extra
    bodies = [body | {"prompt": random_tokens(20 + i, seed=10 + i)} for i in range(8)]
    for index in (0, 1):
        bodies[index] |= {"n": 2, "prompt_logprobs": 0}
    for index in (2, 3):
        bodies[index] |= {"structured_outputs": {"regex": "(a|é|€){500}"}}
    streams, pids = (
        list(map(Stream, bodies)),
        {k: int(x["pid"]) for k, x in replicas(server).items()},
    )
    with frozen(thawed := list(pids.values())) as creep_until:
        reading = [pool.submit(stream.read, server) for stream in streams]
        creep_until(lambda: all(stream.begun for stream in streams))
        running = by_replica(server, "num_requests_running")
        victim, survivor = sorted(running, key=running.get, reverse=True)
        if not hang:
            os.kill(pids[victim], signal.SIGKILL)
        thawed.remove(pids[victim])
    for future in reading:
        stream = future.result()
        assert stream.choices == Stream(stream.body).read(alone).choices and len(stream.ids) == 1
    assert by_replica(server, "resumed_requests_total")[survivor] >= 1
    return victim, streams
