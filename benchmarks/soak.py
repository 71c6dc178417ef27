"""Abuses a loopback server that has a small pool and every feature on, for a bounded time.

Every completed answer is compared with the same request alone, on a server with none of them. A
hostile client sends what is costly or past a limit, while bystanders time the pauses in their streams.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import random
import re
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from common import SMALL, memory_of, serving
from families import COMMON, checkpoint
from hostile import PAST_A_LIMIT, costly

from samebits.tools.verify.findings import QUESTIONS, story
from samebits.util.latency import shorten_pauses

CLIENTS = 12
PATIENCE = 120  # seconds of silence that count as a hang
LONGEST_PAUSE, SLOWEST_REFUSAL = 1, 2  # seconds
HEADROOM = 1 << 30  # the memory that each of a server's processes may add to what it started with
MODEL_FLAGS = ["--max-model-len", 384, "--quantization", "int8"]
FEATURES = [
    *("--num-blocks", 64, "--block-size", 8, "--max-num-seqs", 6, "--max-num-queued-reqs", 16),
    *("--scheduling-policy", "priority", "--preemption-mode", "swap", "--swap-space", 0.01),
    *("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 4}'),
]
# On random weights, with SMALL's tokenizer.
HYBRID = COMMON | {
    "model_type": "qwen3_5_text",
    "vocab_size": 49152,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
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
BYSTANDERS = [{}, {"structured_outputs": {"regex": "([a-z]+ ){200}"}}]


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


def judge(response, manner, expected, index):
    try:
        found = read_answer(response, 0.1 * (manner == "slow"))
    except TimeoutError:
        return f"FAULT: request {index} fell silent"
    return manner if found == expected else f"FAULT: request {index} got another answer"


def client(url, requests, expected, seed, deadline):
    chance, seen = random.Random(seed), Counter()
    while time.monotonic() < deadline:
        index, stream = chance.choice(list(expected))
        path, body = requests[index]
        body = body | {"stream": stream, "priority": chance.randint(-2, 2)}
        manner = chance.choice(["plain"] * 5 + ["slow", "leaving", "leaving", "malformed"])
        if manner == "malformed":
            name = chance.choice([x for x in body if x != "priority"])  # a huge one waits for ever
            body = json.dumps(body | {name: chance.choice(WRONG)}).encode()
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
        elif manner != "malformed":
            manner = judge(response, manner, expected[index, stream], index)
        connection.close()
        seen[manner] += 1
    return seen


def metrics(url):
    text = send(url, "/metrics").getresponse().read().decode()
    return {name: float(x) for name, x in re.findall(r"^\w+:(\w+)\S* (\S+)$", text, re.M)}


def hostile_client(url, deadline):
    """It leaves whatever has not been answered after a moment."""
    chance, seen = random.Random(0), Counter()
    for serial in itertools.count():
        for name, body in (PAST_A_LIMIT | costly(serial)).items():
            if time.monotonic() > deadline:
                return seen
            with contextlib.closing(send(url, "/v1/completions", body)) as connection:
                connection.sock.settimeout(chance.choice([0.1, 3]))
                with contextlib.suppress(TimeoutError, ConnectionResetError):
                    if connection.getresponse().status == 500:
                        seen[f"FAULT: a 500 for {name}"] += 1
            seen["hostile"] += 1


def bystander(url, extra, deadline):
    """The pauses between its tokens. It is urgent, so that it is not preempted for others."""
    body = {"prompt": "Once", "max_tokens": 100, "ignore_eos": True, "logprobs": 0}
    body |= {"stream": True, "priority": -9} | extra
    pauses = []
    while time.monotonic() < deadline:
        with contextlib.closing(send(url, "/v1/completions", body)) as connection:
            times = [time.monotonic() for _ in connection.getresponse()]
        pauses += [later - earlier for earlier, later in itertools.pairwise(times)]
        time.sleep(0.2)
    return pauses


def family_of(pid):
    """A process and its descendants: the engine, and the grammars' processes."""
    with contextlib.suppress(OSError):
        yield pid
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in path.read_text().split():
                yield from family_of(int(child))


def total_memory(pid):
    """In MiB. A page that forks share counts once."""
    kib = 0
    for member in family_of(pid):
        with contextlib.suppress(OSError, TypeError):  # it has just ended
            kib += int(
                re.search(r"Pss:\s*(\d+)", Path(f"/proc/{member}/smaps_rollup").read_text())[1]
            )
    return kib >> 10


def cap_memory(pid):
    for member in family_of(pid):
        limit = memory_of(member, "VmData") + HEADROOM
        resource.prlimit(member, resource.RLIMIT_DATA, (limit, limit))


def check_limits(url):
    for name, body in PAST_A_LIMIT.items():
        began = time.monotonic()
        response = send(url, "/v1/completions", body).getresponse()
        seconds, message = time.monotonic() - began, json.load(response)["error"]["message"]
        print(f"{name}: {response.status} after {seconds:.2f} s: {message[:110]}")
        if response.status not in (400, 413) or seconds > SLOWEST_REFUSAL:
            yield f"the limit on {name} does not hold"


def soak(url, server, requests, expected, seconds):
    """What the clients saw, the bystanders' pauses, and the memory in each tenth of the time."""
    shorten_pauses()  # or the bystanders would time this process's own
    deadline, sizes = time.monotonic() + seconds, []
    with ThreadPoolExecutor(CLIENTS + 1 + len(BYSTANDERS)) as pool:
        clients = [
            pool.submit(client, url, requests, expected, i, deadline) for i in range(CLIENTS)
        ]
        clients.append(pool.submit(hostile_client, url, deadline))
        bystanders = [pool.submit(bystander, url, extra, deadline) for extra in BYSTANDERS]
        for _ in range(10):
            samples = []
            for _ in range(20):
                time.sleep(seconds / 200)
                samples.append(total_memory(server.pid))
            sizes.append(statistics.median_low(samples))
    seen = sum((x.result() for x in clients), Counter())
    return seen, [max(x.result()) for x in bystanders], sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--hybrid", action="store_true", help="serve a small Qwen3.5 shape")
    parser.add_argument("--seconds", type=int, default=600)
    given, requests = parser.parse_args(), list(make_requests())
    model = [checkpoint("hybrid", HYBRID), "--tokenizer", SMALL] if given.hybrid else [given.model]
    with serving(*model, *MODEL_FLAGS, "--no-enable-prefix-caching") as (url, server, _):
        cap_memory(server.pid)
        faults = list(check_limits(url))
        expected = {
            (index, stream): read_answer(send(url, path, body | {"stream": stream}).getresponse())
            for index, (path, body) in enumerate(requests)
            for stream in (False, True)
        }
    trace = tempfile.NamedTemporaryFile()  # noqa: SIM115
    flags = [*MODEL_FLAGS, *FEATURES, "--trace-file", trace.name]
    with serving(*model, *flags) as (url, server, log):
        seen, pauses, sizes = soak(url, server, requests, expected, given.seconds)
        time.sleep(2)
        final = metrics(url)
        faults += ["the log has a traceback"] * ("Traceback" in log.read_text())
    acted = ("num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens")
    held = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "swap_bytes")
    print(dict(seen), {name: final[f"{name}_total"] for name in acted}, f"MiB: {sizes}", sep="\n")
    print("longest pauses, without and with a grammar:", *(f"{x:.2f} s" for x in pauses))
    faults += [name for name in seen if name.startswith("FAULT")]
    faults += [f"no {name}" for name in acted if not final[f"{name}_total"]]
    faults += [f"{name} is {final[name]} at rest" for name in held if final[name]]
    faults += ["memory grew in the second half"] * (sizes[-1] > 1.05 * max(sizes[:5]))
    faults += ["a bystander's stream paused"] * (max(pauses) > LONGEST_PAUSE)
    sys.exit("\n".join(faults) or print("No fault."))


if __name__ == "__main__":
    main()
