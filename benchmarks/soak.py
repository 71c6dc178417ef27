"""Abuses a loopback server that has a small pool and every feature on, for a bounded time.

Every completed answer is compared with the same request alone, on a server with none of them.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from common import SMALL, memory_of, serving

from samebits.tools.verify.findings import QUESTIONS, story

CLIENTS = 12
PATIENCE = 120  # seconds of silence that count as a hang
MODEL_FLAGS = ["--max-model-len", 384, "--quantization", "int8"]
FEATURES = [
    *("--num-blocks", 64, "--block-size", 8, "--max-num-seqs", 6, "--max-num-queued-reqs", 10),
    *("--scheduling-policy", "priority", "--preemption-mode", "swap", "--swap-space", 0.01),
    *("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 4}'),
]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
EXTRAS = [
    {},
    {"n": 2},
    {"temperature": 0},
    {"stop": ["the", "."], "min_tokens": 4, "max_tokens": 24},
    {"top_p": 0.8, "presence_penalty": 1, "repetition_penalty": 1.2},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"structured_outputs": {"regex": "[a-z ]+[.]"}},
]
WRONG = [None, -1, 1e308, 10**30, "", "\ud800", [], [[]], {}, {"a": None}, True]
LIMITS = {
    "body": b" " * (17 << 20),
    "nesting": b"[" * 10**6,
    "prompt": {"prompt": "word " * 10**6},
    "n": {"n": 10**6},
    "prompts": {"prompt": ["a"] * 10**5},
    "stop": {"stop": ["a"] * 10**5},
    "logprobs": {"logprobs": 10**4},
    "schema": {"structured_outputs": {"json": {"enum": list(range(10**5))}}},
}


def make_requests():
    pick = random.Random(0).choice
    for seed in range(60):
        text = story(pick([0, 0, 8, 25]), seed % 3) + pick(QUESTIONS)
        body = {"seed": seed, "max_tokens": pick([1, 8, 24, 48])} | pick(EXTRAS)
        if seed % 2:
            yield "/v1/completions", body | {"prompt": text, "logprobs": 1, "echo": seed % 8 == 1}
        else:
            if seed % 8 == 0:
                body, text = (
                    {"tools": [TOOL], "tool_choice": "required", "seed": seed, "max_tokens": 24},
                    "Rome?",
                )
            yield (
                "/v1/chat/completions",
                body | {"messages": [{"role": "user", "content": text}], "logprobs": True},
            )


def send(url, path, body=None):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)
    data = body if isinstance(body, bytes | None) else json.dumps(body)
    # The server may answer before it has read a body that is too large.
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        connection.request(
            "GET" if body is None else "POST", path, data, {"Content-Type": "application/json"}
        )
    return connection


def merge(old, new):
    """Join the pieces of a stream."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merge(old.get(key), value) for key, value in new.items()}
    return old if new is None else old + new if isinstance(old, str | list) else new


def read_answer(response, pause=0.0):
    """Each choice, without what the promise leaves out: ids and where chunks end."""
    choices = {}
    for line in response:
        time.sleep(pause)
        if (text := line.removeprefix(b"data:").strip()) and text != b"[DONE]":
            reply = json.loads(text)
            assert "choices" in reply, reply
            for choice in reply["choices"]:
                choice.pop("seed", None)
                for call in (choice.get("delta") or choice.get("message") or {}).pop(
                    "tool_calls", []
                ):
                    choice["calls"] = choice.get("calls", "") + "".join(call["function"].values())
                choices[choice["index"]] = merge(choices.get(choice["index"]), choice)
    return choices


def client(url, requests, expected, seed, deadline):
    chance, seen = random.Random(seed), Counter()
    while time.monotonic() < deadline:
        index, stream = chance.choice(list(expected))
        path, body = requests[index]
        body = body | {"stream": stream, "priority": chance.randint(-2, 2)}
        manner = chance.choice(["plain"] * 5 + ["slow", "leaving", "leaving", "malformed"])
        if manner == "malformed":
            body = json.dumps(body | {chance.choice(list(body)): chance.choice(WRONG)}).encode()
            body = body[: chance.choice([None, None, chance.randrange(len(body))])]
        connection = send(url, path, body)
        if manner == "leaving":
            time.sleep(chance.random() ** 3 * 2)
        elif (response := connection.getresponse()).status == 503 and response.getheader(
            "Retry-After"
        ):
            manner = "overloaded"
            time.sleep(0.5)
        elif response.status >= 500 or (response.status != 200 and manner != "malformed"):
            manner = f"FAULT: {response.status} {response.read(200)}"
        elif manner == "malformed":
            response.read()
        elif read_answer(response, 0.1 * (manner == "slow")) != expected[index, stream]:
            manner = f"FAULT: request {index} got another answer"
        connection.close()
        seen[manner] += 1
    return seen


def metrics(url):
    text = send(url, "/metrics").getresponse().read().decode()
    return {name: float(x) for name, x in re.findall(r"^\w+:(\w+)\S* (\S+)$", text, re.M)}


def check_limits(url):
    for name, extra in LIMITS.items():
        body, began = (
            extra if isinstance(extra, bytes) else {"prompt": "a"} | extra,
            time.monotonic(),
        )
        status = send(url, "/v1/completions", body).getresponse().status
        print(f"past the limit on {name}: {status} after {time.monotonic() - began:.2f} s")
        yield from [] if status in (400, 413) else [f"the limit on {name} does not hold"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--seconds", type=int, default=600)
    given, requests = parser.parse_args(), list(make_requests())
    with serving(given.model, *MODEL_FLAGS, "--no-enable-prefix-caching") as (url, _, _):
        expected = {
            (index, stream): read_answer(send(url, path, body | {"stream": stream}).getresponse())
            for index, (path, body) in enumerate(requests)
            for stream in (False, True)
        }
        faults = list(check_limits(url))
    trace = tempfile.NamedTemporaryFile()  # noqa: SIM115
    with serving(given.model, *MODEL_FLAGS, *FEATURES, "--trace-file", trace.name) as (
        url,
        server,
        log,
    ):
        pids, sizes = [server.pid, re.search(r"engine is process (\d+)", log.read_text())[1]], []
        deadline = time.monotonic() + given.seconds
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [
                pool.submit(client, url, requests, expected, i, deadline) for i in range(CLIENTS)
            ]
            for _ in range(10):
                time.sleep(given.seconds / 10)
                sizes.append(sum(map(memory_of, pids)) >> 20)
        seen = sum((x.result() for x in clients), Counter())
        time.sleep(2)
        final = metrics(url)
        faults += ["the log has a traceback"] * ("Traceback" in log.read_text())
    acted = ("num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens")
    held = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "swap_bytes")
    print(dict(seen), {name: final[f"{name}_total"] for name in acted}, f"MiB: {sizes}", sep="\n")
    faults += [name for name in seen if name.startswith("FAULT")]
    faults += [f"no {name}" for name in acted if not final[f"{name}_total"]]
    faults += [f"{name} is {final[name]} at rest" for name in held if final[name]]
    faults += ["memory grew in the second half"] * (sizes[-1] > 1.03 * sizes[4])
    sys.exit("\n".join(faults) or print("No fault."))


if __name__ == "__main__":
    main()
