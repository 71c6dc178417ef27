"""A damaged model file, prepared file or record gives right answers or an error that says so."""

import contextlib
import shutil
import sqlite3

import gguf
import pytest
from support.commands import in_process
from support.driving import answer, greedy, run
from support.fuzzing import ODD_VALUES, chances, overwrite
from support.gguf_files import converted, rewrite

from samebits import LLM
from samebits.util.errors import EngineError

SMALL = {"num_blocks": 4, "max_model_len": 16, "threads": 1}
FAMILIES = ("llama", "qwen3_5-mtp", "gemma4", "glm4_moe_lite", "qwen4_exp", "bert", "nemotron_h")


def outcome(model, **options):
    with LLM(model, **SMALL | options) as llm:
        return answer(run(llm, [5, 6, 7], greedy(2)))


def test_damaged_gguf_files(tmp_path):
    files, path = [converted(name, tmp_path) for name in FAMILIES], tmp_path / "damaged.gguf"
    readers, outcomes = {file: gguf.GGUFReader(file) for file in files}, set()
    numbers = [x for x in ODD_VALUES if type(x) in (int, float, bool, str) and x != 10**400]
    for chance in chances(60):
        reader = readers[file := chance.choice(files)]
        if chance.random() < 0.5:
            path.write_bytes(overwrite(chance, file.read_bytes(), range(reader.data_offset)))
        else:
            key = chance.choice([x for x in reader.fields if not x.startswith("GGUF.")])
            try:
                rewrite(file, path, metadata={key: chance.choice(numbers)})
            except Exception:  # the format has no such value
                continue
        try:
            outcome(path)
            outcomes.add("answered")
        except (ValueError, EngineError) as error:
            assert str(error)
            outcomes.add("refused")
    assert outcomes == {"answered", "refused"}


def test_damaged_prepared_files(tiny, tmp_path):
    options = {"map_weights": True, "prepared_dir": str(tmp_path)}
    expected, [path] = outcome(tiny, **options), tmp_path.glob("*.prepared")
    whole, remade = path.read_bytes(), 0
    for chance in chances(25):
        within = chance.choice([range(len(whole)), range(len(whole) - 3000, len(whole)), range(30)])
        path.unlink()
        path.write_bytes(damaged := overwrite(chance, whole, within))
        assert in_process("list", "--prepared-dir", tmp_path)[0] == 0
        assert outcome(tiny, **options) == expected
        remade += path.read_bytes() != damaged
    assert remade


def damage_a_cell(chance, path):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        table = chance.choice(["episodes", "steps", "steps", "chunks", "events", "texts"])
        column = chance.choice(connection.execute(f"PRAGMA table_info({table})").fetchall())[1]
        value = chance.choice([None, 0, 1, 2, -1, 2**62, 1e300, "", "x", "\x1b[2J", b"", b"\xff"])
        with contextlib.suppress(sqlite3.IntegrityError):
            query = f"UPDATE {table} SET {column} = ? WHERE rowid = ?"
            connection.execute(query, (value, chance.choice([1, 2, 3])))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_damaged_records(tiny, tmp_path):
    with LLM(tiny, record=tmp_path / "whole") as llm:
        chat = []
        for text in ("One", "Two", "Three"):
            chat.append({"role": "user", "content": text})
            chat.append(llm.chat(chat, greedy(4), use_tqdm=False)[0].outputs[0].message)
    episode, outcomes = in_process("episodes", tmp_path / "whole")[1].splitlines()[-1][:15], set()
    commands = [["episodes"], ["episodes", "--events"], ["episodes", "--json"], ["show", episode]]
    commands += [["diff", episode, episode], ["replay", "--num-blocks", 32], ["forget", episode]]
    for chance in chances(15):
        shutil.rmtree(folder := tmp_path / "damaged", ignore_errors=True)
        path = shutil.copytree(tmp_path / "whole", folder) / "record.sqlite"
        if chance.random() < 0.5:
            damage_a_cell(chance, path)
        else:
            used = [at for at, byte in enumerate(path.read_bytes()) if byte]
            path.write_bytes(overwrite(chance, path.read_bytes(), used))
        for name, *arguments in commands:
            try:
                status, printed = in_process(name, folder, *arguments)
                assert "\x1b" not in printed and status == 0
                outcomes.add("read")
            except (ValueError, OSError) as error:
                assert str(error)
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}
