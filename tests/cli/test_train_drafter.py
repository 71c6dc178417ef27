import json

import numpy as np
import pytest
import torch
from support.checkpoints import TINY
from support.commands import in_process
from support.driving import drain, greedy
from support.heads import Eagle3Reference, record_logits, reference_logits

from samebits import LLM
from samebits.head_training import answers, fitting
from samebits.head_training.network import Network
from samebits.head_training.prompts import read_prompts

ASKS = [f"Say {x}" for x in range(12)]


@pytest.fixture
def train(tiny, tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text(
        "".join(json.dumps({"prompt": x}) + "\n" for x in ASKS)
    )

    def command(name, *flags, model=tiny):
        arguments = ("-i", file, "-o", tmp_path / name, "--max-tokens", 24, *flags)
        return in_process("train-drafter", model, *arguments)[1], tmp_path / name

    return command


def test_a_trained_head_drafts_well_and_computes_what_was_trained(train, tiny, monkeypatch):
    printed, head = train("head", "--epochs", 150)
    assert sorted(x.name for x in head.iterdir()) == ["config.json", "model.safetensors"]
    assert '"method": "eagle3"' in printed
    logits, drafts = record_logits(monkeypatch), {"model": str(head), "adaptive": False}
    drafts["num_speculative_tokens"] = 2
    with LLM(tiny, speculative_config=drafts, kv_cache_dtype="float32") as llm:
        llm.engine.add_request("one", ASKS[3], greedy(24))
        steps = drain(llm.engine)[1]
    assert sum(x.accepted for x in steps) > 0.6 * sum(x.drafted for x in steps)

    known, [draft] = place = next(x for x in logits if x[1])
    reference = Eagle3Reference(head, tiny)
    np.testing.assert_allclose(logits[place], reference_logits(reference, *place), atol=1e-3)
    network = Network(json.loads((head / "config.json").read_text()))
    names = {name: name.replace("midlayer", "layers.0")[:-7] for name in network.state_dict()}
    network.load_state_dict({name: reference.tensors[x] for name, x in names.items()})
    with torch.no_grad():
        inputs = reference.target(torch.tensor([[*known, draft]]), output_hidden_states=True)[-1]
        layers = reference.config["eagle_aux_hidden_state_layer_ids"]
        _, second = network(inputs[0], torch.cat([inputs[x] for x in layers], -1), 2)
    expected = second[0, -1] @ reference.tensors["lm_head"].T
    np.testing.assert_allclose(logits[place][logits[place] > -np.inf], expected, atol=1e-3)


def test_an_interrupted_run_resumes_to_the_same_head(train, monkeypatch):
    def interrupt(owner, name, after):
        original, calls = getattr(owner, name), []

        def counted(*arguments):
            calls.append(arguments)
            if len(calls) == after + 1:
                raise KeyboardInterrupt
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)
        return calls

    _, whole = train("whole", "--epochs", 5)
    monkeypatch.setattr(fitting, "SAVE_SECONDS", 0)
    written, steps = interrupt(answers.Answer, "write", 5), interrupt(fitting.Fitter, "_step", 3)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train("parts", "--epochs", 5)
    with pytest.raises(ValueError, match="another --max-tokens"):
        train("parts", "--max-tokens", 9)
    _, parts = train("parts", "--epochs", 5)
    assert (len(written), len(steps)) == (len(ASKS) + 1, 5 + 1)
    assert (parts / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("epochs", "expected"), [(5, [torch.optim.Muon] * 3), (6, [torch.optim.AdamW] * 6)]
)
def test_only_a_resumed_run_keeps_its_optimizer_on_another_cpu(
    train, monkeypatch, epochs, expected
):
    step, used = fitting.Fitter._step, []

    def noted(fitter, optimizers, *arguments):
        if has_bfloat16 and len(used) == 2:
            raise KeyboardInterrupt
        used.append(type(optimizers[-1]))
        return step(fitter, optimizers, *arguments)

    monkeypatch.setattr(fitting.Fitter, "_step", noted)
    monkeypatch.setattr(fitting, "SAVE_SECONDS", 0)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
    has_bfloat16 = True
    with pytest.raises(KeyboardInterrupt):
        train("head", "--epochs", 5)
    has_bfloat16 = False
    train("head", "--epochs", epochs)
    assert used == [torch.optim.Muon] * 2 + expected


def test_nothing_is_overwritten_and_a_looped_model_is_refused(train, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/config.json").write_text("{}")
    with pytest.raises(ValueError, match="is not empty"):
        train("taken")
    with pytest.raises(ValueError, match="this model loops"):
        train("head", model=TINY / "ouro")


def test_prompts_come_in_several_forms(tmp_path):
    asked = [{"role": "user", "content": "Hi"}]
    lines = [
        {"messages": asked},
        {"prompt": asked},
        {"custom_id": "a", "body": {"messages": asked}},
    ]
    lines.append({"messages": [*asked, {"role": "assistant", "content": "Hello"}]})
    (file := tmp_path / "prompts.jsonl").write_text("\r\n".join(map(json.dumps, lines)), "utf-16")
    assert [x.fields["messages"] for x in read_prompts(file)] == [asked] * 4
    for line, cause in (('{"text": "Hi"}', "line 2 .*messages"), ("{oops", "line 2 .* not JSON")):
        file.write_text(f"{json.dumps(lines[0])}\n{line}\n")
        with pytest.raises(ValueError, match=cause):
            read_prompts(file)
