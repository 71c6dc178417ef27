"""Abuses a loopback server that has a small pool and every feature on, for a bounded time.

Every completed answer is compared with the same request alone, on a server with none of them and the
weights that the answer names. A trainer goes back and forth between two sets of weights, a hostile
client sends what is costly or past a limit, and bystanders time the pauses in their streams.
"""

import argparse
import base64
import contextlib
import http.client
import io
import itertools
import json
import random
import re
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from common import SMALL, memory_of, serving
from families import COMMON, checkpoint
from hostile import PAST_A_LIMIT, costly
from PIL import Image
from safetensors.numpy import save_file

from samebits import LLM
from samebits.tools.verify.findings import QUESTIONS, story
from samebits.tools.verify.workload import write_adapter
from samebits.util.process import shorten_pauses

CLIENTS = 12
PATIENCE = 120  # seconds of silence that count as a hang
LONGEST_PAUSE, SLOWEST_REFUSAL = 1, 2  # seconds
UPDATE_EVERY = 20  # seconds
SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE, TILE_SECONDS = '{"do_image_splitting": false}', 4
HEADROOM = 1 << 30  # the memory that each of a server's processes may add to what it started with
MODEL_FLAGS = ["--max-model-len", 384, "--quantization", "int8", "--enable-updates"]
FEATURES = [
    *("--num-blocks", 64, "--block-size", 8, "--max-num-seqs", 6, "--max-num-queued-reqs", 16),
    *("--scheduling-policy", "priority", "--preemption-mode", "swap", "--swap-space", 0.01),
    *("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 4}'),
    *("--kv-cache-dir-bytes", 200 << 20, "--encoder-cache-size", 128),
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


def make_requests(sees):
    pick = random.Random(0).choice
    for seed in range(40):
        text = story(pick([0, 0, 8, 25]), seed % 3) + pick(QUESTIONS)
        body = {"seed": seed, "max_tokens": pick([1, 8, 24, 48])} | pick(EXTRAS)
        if seed % 3 == 0:
            body["model"] = "adapter"
        if seed % 2:
            yield "/v1/completions", body | {"prompt": text, "logprobs": 1, "echo": seed % 8 == 1}
            continue
        if seed % 8 == 2:
            body.pop("n", None)
            yield "/v1/responses", body | {"input": text, "top_logprobs": 1}
            continue
        if seed % 8 == 0:
            body = {"tools": [TOOL], "tool_choice": "required", "seed": seed, "max_tokens": 24}
            text = "Rome?"
        if seed % 8 == 4 and sees:
            text = [image_part(pick(["red", "blue"])), {"type": "text", "text": pick(QUESTIONS)}]
        messages = [{"role": "user", "content": text}]
        yield "/v1/chat/completions", body | {"messages": messages, "logprobs": True}


def image_part(colour):
    Image.new("RGB", (64, 64), colour).save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def write_training(model, scratch):
    """An adapter, and two updates of the small tensors, of which the first changes nothing."""
    with LLM(model) as llm:
        ledger = llm.engine.parts.weights.ledger
        write_adapter(ledger, scratch / "adapter")
    updates = {scratch / "first": 1.0, scratch / "second": 0.95}
    for folder, factor in updates.items():
        folder.mkdir()
        tensors = {name: factor * x for name, x in ledger.floats.items()}
        save_file(tensors, folder / "model.safetensors")
    return list(updates)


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
    """The fingerprint, and each choice without what the promise leaves out: where chunks end."""
    fingerprint, choices = None, {}
    for line in response:
        time.sleep(pause)
        if (text := line.removeprefix(b"data:").strip()).startswith(b"{"):
            reply = json.loads(text)
            reply = reply.get("response", reply)
            assert not reply.get("error"), reply
            fingerprint = reply.get("system_fingerprint", fingerprint)
            if "output" in reply:  # the last event of a response has it all
                choices = reply["output"]
            for choice in reply.get("choices", ()):
                choice.pop("seed", None)
                for call in (choice.get("delta") or choice.get("message") or {}).pop(
                    "tool_calls", []
                ):
                    choice["calls"] = choice.get("calls", "") + "".join(call["function"].values())
                choices[choice["index"]] = merge(choices.get(choice["index"]), choice)
    return fingerprint, choices


def judge(response, manner, expected, index):
    try:
        found = read_answer(response, 0.1 * (manner == "slow"))
    except TimeoutError:
        return f"FAULT: request {index} fell silent"
    return manner if found in expected else f"FAULT: request {index} got another answer"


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


def update(url, folder):
    response = send(url, "/update_weights", {"weight_dir": str(folder)}).getresponse()
    return "update" if response.status == 200 else f"FAULT: {response.read(200)}"


def trainer(url, updates, deadline):
    seen = Counter()
    for folder in itertools.cycle(reversed(updates)):
        time.sleep(UPDATE_EVERY)
        if time.monotonic() > deadline:
            return seen
        seen[update(url, folder)] += 1


def metrics(url):
    text = send(url, "/metrics").getresponse().read().decode()
    return {name: float(x) for name, x in re.findall(r"^\w+:(\w+)\S* (\S+)$", text, re.M)}


def hostile_client(url, deadline):
    """Send costly requests, and abandon any that is not answered after a moment."""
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
    """The memory of a process tree in MiB. A page that forks share counts once."""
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


def soak(url, server, requests, expected, updates, seconds):
    """What the clients saw, the bystanders' pauses, and the memory in each tenth of the time."""
    shorten_pauses()  # or the bystanders would time this process's own
    deadline, sizes = time.monotonic() + seconds, []
    with ThreadPoolExecutor(CLIENTS + 2 + len(BYSTANDERS)) as pool:
        clients = [
            pool.submit(client, url, requests, expected, i, deadline) for i in range(CLIENTS)
        ]
        clients.append(pool.submit(hostile_client, url, deadline))
        clients.append(pool.submit(trainer, url, updates, deadline))
        bystanders = [pool.submit(bystander, url, extra, deadline) for extra in BYSTANDERS]
        for _ in range(10):
            samples = []
            for _ in range(20):
                time.sleep(seconds / 200)
                samples.append(total_memory(server.pid))
            sizes.append(statistics.median_low(samples))
    seen = sum((x.result() for x in clients), Counter())
    return seen, [max(x.result()) for x in bystanders], sizes


def answers_alone(url, requests, updates):
    """Each request's answer, whole and streamed, under each set of weights."""
    expected = defaultdict(list)
    for folder in updates:
        update(url, folder)
        for (index, (path, body)), stream in itertools.product(enumerate(requests), (False, True)):
            response = send(url, path, body | {"stream": stream}).getresponse()
            expected[index, stream].append(read_answer(response))
    return expected


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--model", default=SMALL)
    kind.add_argument("--hybrid", action="store_true", help="serve a small Qwen3.5 shape")
    kind.add_argument("--images", action="store_true", help=f"serve {SEEING}")
    parser.add_argument("--seconds", type=int, default=600)
    given = parser.parse_args()
    model, longest_pause = [given.model], LONGEST_PAUSE
    if given.hybrid:
        model = [checkpoint("hybrid", HYBRID), "--tokenizer", SMALL]
    elif given.images:
        model, longest_pause = [SEEING, "--mm-processor-kwargs", ONE_TILE], TILE_SECONDS
    requests, updates = list(make_requests(given.images)), write_training(model[0], scratch)
    model += [*MODEL_FLAGS, "--lora-modules", f"adapter={scratch / 'adapter'}"]
    with serving(*model, "--no-enable-prefix-caching") as (url, server, _):
        expected = answers_alone(url, requests, updates)
        cap_memory(server.pid)
        faults = list(check_limits(url))
    files = ["--trace-file", scratch / "trace", "--kv-cache-dir", scratch]
    with serving(*model, *FEATURES, *files) as (url, server, log):
        seen, pauses, sizes = soak(url, server, requests, expected, updates, given.seconds)
        time.sleep(2)
        final = metrics(url)
        faults += ["the log has a traceback"] * ("Traceback" in log.read_text())
    acted = ("num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens")
    acted += ("disk_cache_hits", *["encoded_tiles"] * given.images)
    held = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "swap_bytes")
    print(dict(seen), {name: final[f"{name}_total"] for name in acted}, f"MiB: {sizes}", sep="\n")
    print("longest pauses, without and with a grammar:", *(f"{x:.2f} s" for x in pauses))
    faults += [name for name in seen if name.startswith("FAULT")]
    faults += [f"no {name}" for name in acted if not final[f"{name}_total"]]
    faults += [f"{name} is {final[name]} at rest" for name in held if final[name]]
    faults += ["memory grew in the second half"] * (sizes[-1] > 1.05 * max(sizes[:5]))
    faults += ["a bystander's stream paused"] * (max(pauses) > longest_pause)
    sys.exit("\n".join(faults) or print("No fault."))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
