"""`chat` on a terminal and against a server, and `generate` in a pipe."""

import os
import pty
import select
import subprocess

import pytest
from support.checkpoints import write_parrot
from support.commands import COMMAND, samebits
from support.driving import greedy, run
from support.serving import Server, wait_for

from samebits.journal.database import Database
from samebits.journal.reading import Reader

HOSTILE = "\x1b]0;title\x07"


class Terminal:
    def __init__(self, *arguments):
        self._ours, theirs = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        self.process = subprocess.Popen([*COMMAND, *arguments], env=environment, **streams)
        os.close(theirs)
        self.shown = ""

    def expect(self, text):
        """Wait until the text has been shown once more, and then a prompt reads keys again."""
        start = len(self.shown)

        def is_shown():
            while select.select([self._ours], [], [], 0)[0]:
                self.shown += os.read(self._ours, 65536).decode()
            return "\x1b[?2004h" in self.shown[start:].partition(text)[2]

        wait_for(is_shown)

    def type(self, keys):
        os.write(self._ours, keys.encode())


@pytest.mark.full
def test_chat_with_a_server_takes_pastes_history_and_ctrl_c(tmp_path):
    folder = write_parrot(tmp_path / "model", [["@go", "Hello", HOSTILE]])
    (folder / "chat_template.jinja").write_text("{{ messages | tojson }}@go")
    with Server(folder, "--record", tmp_path / "runs") as server:
        terminal = Terminal("chat", "--url", server.url, "--temperature", "0", "--seed", "3")
        try:
            terminal.expect("/clear")
            for keys, shown in [
                ("\x1b[200~one\rtwo\x1b[201~\r", "Hello"),
                ("half a line\x03", "\n"),
                ("/help\r", "Alt-Enter"),
                ("\x1b[A\x1b[A\r", "Hello"),
            ]:
                terminal.type(keys)
                terminal.expect(shown)
            terminal.type("\x04")
            assert terminal.process.wait(60) == 0
        finally:
            terminal.process.kill()
    assert HOSTILE not in terminal.shown and r"\x1b]0;title\x07" in terminal.shown
    reader = Reader(Database.open(tmp_path / "runs"))
    [(_, rows)] = reader.by_setup(None, 0)
    request = list(reader.load(rows))[-1].step.request
    assert [x["content"] for x in request["messages"]] == [
        "one\ntwo",
        "Hello" + HOSTILE,
        "one\ntwo",
    ]
    assert request["seed"] == 3


@pytest.mark.parametrize(
    ("words", "piped", "prompt"),
    [([], "\ufeffone\r\ntwo\r\n", "one\ntwo"), (["Sum up:"], "one\n", "Sum up:\n\none")],
)
def test_generate_reads_what_is_piped_in(llm, tiny, words, piped, prompt):
    flags = ["--raw", "--temperature", 0, "--max-tokens", 1, "--logprobs", 0]
    [choice] = run(llm, prompt, greedy(1)).outputs
    logprob = choice.logprobs[0][choice.token_ids[0]].logprob
    assert str(logprob) in samebits("generate", tiny, *words, *flags, typed=piped).stdout


def test_endless_input_is_refused(tiny):
    with open("/dev/zero") as zeros:
        result = subprocess.run([*COMMAND, "generate", tiny], stdin=zeros, capture_output=True)
    assert result.returncode == 1 and b"has more than 64,000,000 characters" in result.stderr
