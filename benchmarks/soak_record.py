"""Abuses a recording server of several models, and then replays its whole record.

Clients hold conversations and sometimes leave. Engines are killed, the record's disk fills, and at
the end the server itself is killed. The disk is a small tmpfs, so run this as

    unshare --user --map-root-user --mount python benchmarks/soak_record.py
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import HERE, SAMEBITS, SMALL, output_of, serving
from soak import EXTRAS, TOOL, family_of, send, total_memory

from samebits.tools.verify.findings import QUESTIONS

MODELS = {
    "chat": SMALL,
    "looped": HERE.parent / "tests/data/tiny/ouro",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
}
CLIENTS, PERIODS = 8, 12
# What happens at the start of some periods. An engine's memory takes two periods to settle.
EVENTS = {3: "kill", 4: "fill", 5: "free", 6: "kill", 7: "fill", 8: "free"}


def ask(url, path, body, leaves_after=None):
    """A request's outcome, and its JSON if it has come whole."""
    with contextlib.closing(send(url, path, body)) as connection:
        if leaves_after is not None:
            time.sleep(leaves_after)
            return "left", None
        response = connection.getresponse()
        if response.status != 200:
            time.sleep(0.2)
        return str(response.status), json.load(response) if response.status == 200 else None


def client(url, seed, deadline):
    chance, seen = random.Random(seed), Counter()
    while time.monotonic() < deadline:
        model, messages = chance.choice(list(MODELS)), []
        for _ in range(chance.randint(1, 4)):
            messages.append({"role": "user", "content": chance.choice(QUESTIONS)})
            path, body = "/v1/chat/completions", {"messages": messages, "max_tokens": 24}
            body |= chance.choice([*EXTRAS, *[{"tools": [TOOL]}] * (model == "chat")])
            if model == "embed":
                path, body = "/v1/embeddings", {"input": messages[-1]["content"]}
            leaves_after = chance.random() if chance.random() < 0.2 else None
            body |= {"model": model} | (
                {"stream": True} if leaves_after and model != "embed" else {}
            )
            try:
                outcome, reply = ask(url, path, body, leaves_after)
            except (OSError, http.client.HTTPException):
                outcome, reply = "cut" if time.monotonic() > deadline else "FAULT: no reply", None
            seen[outcome] += 1
            if not reply or model == "embed":
                break
            messages.append(
                {"role": "assistant", "content": reply["choices"][0]["message"]["content"] or ""}
            )
    return seen


def engines_of(server):
    children = Path(f"/proc/{server.pid}/task").glob("*/children")
    pids = [int(pid) for path in children for pid in path.read_text().split()]
    return [pid for pid in pids if b"worker" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def disturb(event, server, filler):
    if event == "kill":
        for pid in engines_of(server)[:2]:
            os.kill(pid, signal.SIGKILL)
    elif event == "fill":
        with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
            while file.write(bytes(4096)):
                pass
    elif event == "free":
        filler.unlink()


def soak(disk, seconds):
    """What the clients saw, the memory in each period, and the server's log."""
    models = [f"{name}={model}" for name, model in MODELS.items()]
    flags = ["--record", disk / "runs", "--kv-cache-memory-bytes", "16M", "--max-num-seqs", 4]
    with serving(*models, *flags) as (url, server, log), ThreadPoolExecutor(CLIENTS) as pool:
        deadline, sizes = time.monotonic() + seconds, []
        clients = [pool.submit(client, url, seed, deadline) for seed in range(CLIENTS)]
        for period in range(PERIODS):
            disturb(EVENTS.get(period), server, disk / "filler")
            samples = [
                time.sleep(seconds / PERIODS / 10) or total_memory(server.pid) for _ in range(10)
            ]
            sizes.append(statistics.median_low(samples))
        family = list(family_of(server.pid))
        server.kill()
        seen = sum((x.result() for x in clients), Counter())
        server.wait()
        time.sleep(3)
        seen["FAULT: a process outlived the server"] += sum(map(is_running, family))
        return +seen, sizes, log.read_text()


def is_running(pid):
    with contextlib.suppress(OSError):
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        output_of("mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder)
        stack.callback(output_of, "umount", folder)
        seen, sizes, log = soak(Path(folder), seconds)
        events = output_of(*SAMEBITS, "episodes", Path(folder, "runs"), "--events")
        command = [*SAMEBITS, "replay", f"{folder}/runs", "--json"]
        replayed = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    print(dict(seen), f"MiB: {sizes}", json.dumps(replayed)[:2000], sep="\n")
    faults = [name for name in seen if name.startswith("FAULT")]
    faults += ["a step changed"] * (replayed["same"] < replayed["steps"])
    faults += ["no write was lost, so the disk never filled"] * ("lost" not in events)
    faults += ["memory grew"] * (sizes[-1] > 1.05 * sizes[2])
    faults += ["the log has a traceback"] * ("Traceback" in log)
    sys.exit("\n".join(faults) or print("No fault."))


if __name__ == "__main__":
    main()
