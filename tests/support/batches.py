"""Batch files, run and audited without a process for the command line."""

import json

from samebits.batch.audit import audit
from samebits.batch.run import run_batch
from samebits.config import EngineConfig
from samebits.server.options import ServerOptions


def write_lines(path, records, ending="\n"):
    path.write_text("".join(json.dumps(x) + ending for x in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def line(name, url="completions", **body):
    return {"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": body}


def run_file(model, folder, names=(), **options):
    """Run a batch from the folder's `in` to its `out`, and return the results."""
    server = ServerOptions(served_model_name=list(names))
    run_batch(str(model), EngineConfig(**options), server, folder / "in", folder / "out")
    return read_lines(folder / "out")


def audit_file(model, folder, **options):
    """The counts, and the findings."""
    findings = []
    config = EngineConfig(**options)
    return audit(str(model), config, folder / "in", folder / "out", findings.append), findings


def keep_first(folder, count):
    lines = (folder / "out").read_text().splitlines(keepends=True)
    (folder / "out").write_text("".join(lines[:count]))
