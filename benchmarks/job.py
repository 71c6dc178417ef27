"""A whole evaluation, timed end to end beside vLLM and llama-server. `peers/job.py` has the job."""

import argparse
import statistics
import sys
from functools import partial

from common import HERE, SMALL, alternate, gguf, json_of, ratio, vllm_python

from samebits.util import host

JOB = HERE / "peers/job.py"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", help="the Python of the environment that has gguf")
    parser.add_argument("--vllm", required=True, help="the Python of vLLM's environment")
    parser.add_argument("--llama-server", required=True, help="a native build of that program")
    parser.add_argument("--slots", nargs="+", default=[8, 64], help="llama-server's, to try")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    file, vllm = gguf(given.peers, SMALL, "16-bit"), vllm_python(given.vllm, host.usable_cores())
    contestants = {
        "samebits": partial(json_of, sys.executable, JOB, "samebits", SMALL),
        "vLLM": partial(json_of, *vllm, JOB, "vllm", SMALL),
    }
    for slots in given.slots:
        command = (sys.executable, JOB, given.llama_server, file, slots)
        contestants[f"llama-server, {slots} slots"] = partial(json_of, *command)
    seconds = alternate(contestants, given.rounds)
    for name, times in seconds.items():
        lead = ratio(times, seconds["samebits"])
        print(f"{name}: {statistics.median(times):.1f} s; samebits is {lead:.2f} times as fast")


if __name__ == "__main__":
    main()
