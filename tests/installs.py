"""Installs HEAD outside the checkout with each extra alone, and runs that extra's main job:

    make install-check                       # from a wheel, and from a git URL
    python tests/installs.py wheel:plot git:ray

PyTorch is the tests' own release. Without a GPU, the job of `cuda` runs in Triton's interpreter.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH = "torch==2.13.0"
SETTINGS = {
    "MODEL": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "TINY": str(ROOT / "tests/data/tiny/ouro"),
    "EXAMPLES": str(ROOT / "examples"),
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
CLIENT = """
import json, time, urllib.request
body = json.dumps({"prompt": "Hello", "max_tokens": 4}).encode()
request = urllib.request.Request("http://127.0.0.1:8000/v1/completions", body)
request.add_header("Content-Type", "application/json")
for attempt in range(300):
    try:
        raise SystemExit(not json.load(urllib.request.urlopen(request))["choices"])
    except OSError:
        time.sleep(1)
raise SystemExit("the server never answered")
"""
# With no way out, since Ray queries cloud metadata addresses.
SERVE = """unshare --user --map-root-user --net sh -ec '
    ip link set lo up; samebits serve "$TINY" %s & trap "kill $!; wait" EXIT; python -c "$CLIENT"'
"""
JOBS = {
    "": f"""
        python -c "import importlib.util as u; assert not u.find_spec('torch')"
        python "$EXAMPLES/evaluate.py"; python "$EXAMPLES/agent.py"; {SERVE % ""}""",
    "otel": SERVE % "--otlp-traces-endpoint http://127.0.0.1:4318",
    "plot": 'samebits generate "$TINY" Hi --trace-file t; samebits timeline t -o t.png',
    "compare": """
        echo '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Hi"},
            "expected": "a"}' | tr -d '\\n' > i
        samebits compare "$TINY" -i i --against-quantization int4 --html page.html""",
    "lm-eval": """
        cd "$EXAMPLES/.."; HF_HUB_OFFLINE=1 python -m samebits.lm_eval --model samebits \
            --model_args pretrained="$TINY" --tasks benchmarks/harness/facts.yaml""",
    "inspect": """
        cp "$EXAMPLES"/../benchmarks/harness/few_shot*.py .
        inspect eval few_shot_inspect.py --model "samebits/$MODEL" --limit 2 | grep accuracy""",
    "torch": """
        python "$EXAMPLES/rl_step.py"; printf '{"prompt": "%s"}\\n' a b c > i
        samebits train-drafter "$MODEL" -i i -o head --max-tokens 9""",
    "trl": 'python "$EXAMPLES/grpo.py" trained --steps 1',
    "mpi": SERVE % "--tensor-parallel-size 2",
    "ray": SERVE % "--replicas 2",
    "cuda": """
        command -v nvidia-smi || export TRITON_INTERPRET=1
        samebits generate "$TINY" Hi --raw --max-tokens 2 --device cuda""",
}


def check(case, sources, scratch):
    source, extra = case.split(":")
    folder, began = Path(scratch, f"{source}-{extra}"), time.monotonic()
    requirement = f"samebits[{extra}] @ {sources[source]}"
    script = f"""
        "{sys.executable}" -m venv --without-pip .venv
        "{sys.executable}" -m pip --python .venv install --no-compile -c ../pins "{requirement}"
        . .venv/bin/activate
        {JOBS[extra]}"""
    folder.mkdir()
    environment = os.environ | SETTINGS | {"CLIENT": CLIENT, "PYTHONPATH": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, **pipes)
    verdict = f"FAILED\n{result.stdout[-3000:]}" if result.returncode else "works"
    print(f"{case} after {time.monotonic() - began:.0f} s: {verdict}", flush=True)
    return result.returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        Path(scratch, "pins").write_text(TORCH)
        url = f"git+file://localhost{ROOT}"  # an older pip needs a host
        build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", scratch, url]
        subprocess.run(build, check=True)
        sources = {"wheel": next(Path(scratch).glob("*.whl")).as_uri(), "git": url}
        cases = sys.argv[1:] or [f"{source}:{extra}" for source in sources for extra in JOBS]
        sys.exit(any(list(pool.map(lambda case: check(case, sources, scratch), cases))))
