"""The seconds of a small evaluation, through vLLM's Python interface or a llama-server.

usage: python job.py {samebits,vllm} MODEL
       python job.py PATH/llama-server MODEL.gguf SLOTS
Eight questions follow one prefix of 1,500 tokens, and each gets eight samples of 64 tokens.
PEER_DTYPE in the environment is vLLM's type.
"""

import importlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from socket import AF_UNIX, socket

PREFIX, QUESTIONS, QUESTION, SAMPLES, NEW = 1500, 8, 20, 8, 64
chance = random.Random(0)


def tokens(count):
    return chance.choices(range(100, 40000), k=count)


def seconds_of_job(generate):
    generate([tokens(64)], 4)
    prefix, start = tokens(PREFIX), time.perf_counter()
    made = generate([prefix + tokens(QUESTION) for _ in range(QUESTIONS)], NEW)
    assert made == QUESTIONS * SAMPLES * NEW, made
    return time.perf_counter() - start


def in_process(name, model):
    engine = importlib.import_module(name)
    llm = engine.LLM(model, max_model_len=2048, dtype=os.environ.get("PEER_DTYPE", "auto"))

    def generate(prompts, new):
        params = engine.SamplingParams(n=SAMPLES, max_tokens=new, ignore_eos=True, temperature=1)
        outputs = llm.generate([{"prompt_token_ids": x} for x in prompts], params, use_tqdm=False)
        return sum(len(choice.token_ids) for output in outputs for choice in output.outputs)

    return seconds_of_job(generate)


def served(program, model, slots):
    def ask(prompt, new):
        body = {"prompt": prompt, "n": SAMPLES, "max_tokens": new, "ignore_eos": True}
        connection = HTTPConnection("localhost")
        connection.sock = socket(AF_UNIX)
        connection.sock.connect(address)
        connection.request("POST", "/completion", json.dumps(body | {"temperature": 1}))
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(response.read())
        return sum(choice["tokens_predicted"] for choice in json.load(response))

    def generate(prompts, new):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return sum(pool.map(ask, prompts, [new] * len(prompts)))

    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/server.sock"
        flags = ["--host", address, "-np", slots, "-c", str(2048 * int(slots))]
        server = subprocess.Popen([program, "-m", model, *flags], stdout=sys.stderr)
        try:
            while server.poll() is None:
                try:
                    ask([1], 1)
                except OSError:  # it is still loading
                    time.sleep(0.2)
                else:
                    return seconds_of_job(generate)
            sys.exit("llama-server did not start")
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    print((in_process if sys.argv[1] in ("samebits", "vllm") else served)(*sys.argv[1:]))
