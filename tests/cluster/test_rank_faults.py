"""Ranks that die, hang, differ, or lie on another machine."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.checkpoints import edit_tensors, read_tensors
from support.cluster import BIN, SAMPLED, promised
from support.driving import answer, greedy, ids, random_tokens, run
from support.network import bytes_crossed, neighbour
from support.ranks import pids_of, ranks
from support.serving import Server, is_running, wait_for

from samebits import LLM
from samebits.util.errors import EngineError

pytestmark = pytest.mark.usefixtures("namespace")

PROMPT = random_tokens(20)


@pytest.mark.parametrize("layout", ["2 by 1", "1 by 2"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [(signal.SIGKILL, "of 2 has ended"), (signal.SIGSTOP, "no progress for 2 s")],
)
def test_a_rank_that_dies_or_hangs_fails_the_step_and_leaves_no_process(tiny, layout, fault, cause):
    with LLM(tiny, **ranks(layout)) as llm:
        pids = pids_of(llm)
        shared = re.findall(r"/dev/shm/.*", Path(f"/proc/{pids[0]}/maps").read_text())
        assert shared and all(name.endswith("(deleted)") for name in shared)
        llm.engine.add_request("a", ids(PROMPT), greedy(400))
        for _ in range(6):
            llm.engine.step()
        llm.engine.parts.weights.backend.group.patience = 2
        os.kill(pids[1], fault)
        for _ in range(2):  # and every later step
            with pytest.raises(EngineError, match=cause):
                while True:
                    llm.engine.step()
        wait_for(lambda: not any(map(is_running, pids)), 10)


def test_an_idle_group_is_no_hang_and_listens_only_on_loopback(tiny):
    with neighbour("10.78.0.1", "10.78.0.2"), LLM(tiny, **ranks("2 by 2")) as llm:
        expected, pids = answer(run(llm, PROMPT, greedy())), pids_of(llm)
        llm.engine.parts.weights.backend.group.patience = 0.5
        time.sleep(1.5)
        llm.engine.parts.weights.backend.group.patience = 60
        llm.reset_prefix_cache()
        assert answer(run(llm, PROMPT, greedy())) == expected
        sockets = subprocess.check_output(["ss", "-Hatun"], text=True).splitlines()
        assert sockets and all(x.split()[4].startswith(("127.0.0.1:", "[::1]:")) for x in sockets)
    assert not any(map(is_running, pids))


def test_ranks_end_with_an_engine_that_is_killed(tiny):
    code = "import sys, samebits; from support.ranks import *\n"
    code += "llm = samebits.LLM(sys.argv[1], **ranks('2 by 1'))\n"
    code += "print(*pids_of(llm), flush=True); input()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tiny], env=environment, **pipes) as engine:
        pids = list(map(int, engine.stdout.readline().split()))
        engine.kill()
    assert len(pids) == 2
    wait_for(lambda: not any(map(is_running, pids)), 20)


def test_a_launcher_that_fails_is_named(tiny):
    for launcher, cause in {
        "false": "ended with status 1",
        "no-such-launcher": "No such file",
    }.items():
        with pytest.raises(ValueError, match=f"cannot start the ranks with {launcher}: .*{cause}"):
            LLM(tiny, **ranks("2 by 1"), rank_launcher=launcher, master_addr="127.0.0.1")


NEAR, FAR = "10.78.1.1", "10.78.1.2"


def launcher_across(inside, folder, before=""):
    """mpiexec, with a stand-in for ssh. `before` runs on the far machine, in its own mounts."""
    (ssh := folder / "ssh").write_text(
        f'#!/bin/sh\nhost=$1; shift\n[ "$host" = {NEAR} ] && exec sh -c "$*"\n'
        f'exec {shlex.join(inside)} unshare --mount sh -c "{before} $*"\n'
    )
    ssh.chmod(0o755)
    flags = f"-launcher rsh -launcher-exec {ssh} -hosts {NEAR},{FAR} -localhost {NEAR}"
    return f"{BIN / 'mpiexec'} {flags}"


def test_ranks_on_two_machines_serve_the_same_answers_unless_their_files_differ(tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    name = "model.layers.0.mlp.up_proj.weight"
    edit_tensors(other, {name: -read_tensors(other)[name]})
    body = SAMPLED | {"prompt": random_tokens(400), "max_tokens": 20}
    with neighbour(NEAR, FAR) as inside, Server(tiny) as alone:
        flags = ["--rank-launcher", launcher_across(inside, tmp_path), "--master-addr", NEAR]
        with Server(tiny, "-tp", 2, *flags) as server:
            before = bytes_crossed()
            ours = server.json("/v1/completions", body)
            assert bytes_crossed() - before > 400 * 4 * 72
        assert promised(ours) == promised(alone.json("/v1/completions", body))

        launcher = launcher_across(inside, tmp_path, f"mount --bind {other} {tiny};")
        with pytest.raises(ValueError, match=f"rank 1 has read other values for {name}"):
            LLM(tiny, **ranks("1 by 2"), rank_launcher=launcher, master_addr=NEAR)


def test_a_stranger_is_not_taken_for_a_rank(tiny, tmp_path):
    (launcher := tmp_path / "launcher").write_text(
        f"#!{sys.executable}\nimport os, socket, sys\n"
        "address, port, _ = os.environ['SAMEBITS_ENGINE'].split()\n"
        "with socket.create_connection((address, port)) as x: x.sendall(b'GET / HTTP/1.1')\n"
        f"os.execv({str(BIN / 'mpiexec.gforker')!r}, sys.argv)\n"
    )
    launcher.chmod(0o755)
    options = {"rank_launcher": str(launcher), "master_addr": socket.gethostbyname("localhost")}
    with LLM(tiny, **ranks("2 by 1"), **options) as llm:
        assert answer(run(llm, PROMPT, greedy())) == answer(run(LLM(tiny), PROMPT, greedy()))
