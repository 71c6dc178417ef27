"""`Policy`: its values against rollouts with ==, and its gradients against transformers."""

from array import array

import pytest
import torch
from support.checkpoints import LOOPED, ORDINARY, REAL
from support.driving import chosen_logprobs, greedy, random_tokens, run
from support.families import TRAINABLE
from support.reference import open_reference
from support.reference_backend import ReferenceBackend
from support.training import PROMPTS, Rollouts, assert_close, lists, nudge, with_lora

from samebits import LLM
from samebits.checkpoints.opening import open_checkpoint
from samebits.config import EngineConfig
from samebits.execution.flight import Flight
from samebits.execution.runner import Runner
from samebits.loading.model import open_model
from samebits.torch import Policy, forward, meanings

FAMILIES = [*ORDINARY, *TRAINABLE]
EXITS = {"nanbeige": {"max_loops": 1}, "ouro": {"exit_threshold": 0.6}, "huginn": {"max_loops": 3}}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(forward, "HEAD_ROWS", 25)
    monkeypatch.setattr(meanings, "QUERY_BLOCK", 30)


def engine(folder, **options):
    return LLM(folder, logprobs_mode="processed_logprobs", max_model_len=128, **options)


def loss_of(logprobs):
    joined = torch.cat(logprobs)
    return (joined * torch.arange(len(joined)).cos()).sum()


def take_gradients(model, logprobs):
    model.zero_grad()
    loss_of(logprobs).backward()
    trained = (pair for pair in model.named_parameters() if "ngram_embedding" not in pair[0])
    return {name: x.grad for name, x in trained if x.grad is not None}


def own_logprobs(model, rollouts):
    """Logprobs from the module's own forward pass."""
    found = []
    for tokens, choice in zip(rollouts.sequences, rollouts.choices, strict=True):
        count = len(choice.token_ids)
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0, -count - 1 : -1]
        if choice.sampling_mask:
            allowed = torch.zeros_like(logits)
            for row, mask in zip(allowed, choice.sampling_mask.token_ids, strict=True):
                row[mask] = 1
            logits = logits + allowed.log()
        logprobs = (logits / rollouts.params.temperature).log_softmax(-1)
        found.append(logprobs[range(count), choice.token_ids])
    return found


def assert_gradients_like_the_modules_own(policy, rollouts):
    found = take_gradients(policy.model, rollouts.scored_by(policy))
    assert_close(found, take_gradients(policy.model, own_logprobs(policy.model, rollouts)))


def assert_on_policy_through_training(llm, policy, **options):
    optimiser, fingerprints = torch.optim.AdamW(policy.model.parameters(), 1e-3), set()
    for _ in range(3):
        policy.sync()
        rollouts = Rollouts(llm, **options)
        logprobs = rollouts.scored_by(policy)
        assert lists(logprobs) == rollouts.logprobs
        fingerprints.add(llm.fingerprint)
        take_gradients(policy.model, logprobs)
        optimiser.step()
    assert len(fingerprints) == 3
    return rollouts


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_rollouts_bits_and_transformers_gradients(folders, family):
    model = open_reference(folders[family])
    with engine(folders[family], kv_cache_dtype="float32") as llm:
        assert_gradients_like_the_modules_own(Policy(llm, model), Rollouts(llm))
    with engine(folders[family], max_num_batched_tokens=16) as llm:
        assert_on_policy_through_training(llm, Policy(llm, model, recompute=True))


@pytest.mark.full
def test_the_real_model():
    model, prompts = open_reference(REAL), ["The sea is", "def f(x):\n    return"]
    with engine(REAL, kv_cache_dtype="float32") as llm:
        assert_gradients_like_the_modules_own(Policy(llm, model), Rollouts(llm, prompts))
    with engine(REAL) as llm:
        assert_on_policy_through_training(llm, Policy(llm, model), prompts=prompts)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", LOOPED)
def test_looped_families_replay_their_exits(folders, family, recompute):
    with engine(folders[family], kv_cache_dtype="float32") as llm:
        policy, rollouts = Policy(llm, recompute=recompute), Rollouts(llm, **EXITS[family])
        assert len(set(rollouts.choices[0].exit_loops)) > 1
        found = take_gradients(policy.model, rollouts.scored_by(policy))
        full_depth = policy.logprobs(rollouts.sequences, 0.7)
        assert [x[-12:] for x in lists(full_depth)] != rollouts.logprobs
        assert_close(*beside_the_reference(found, folders[family], rollouts))
        assert_on_policy_through_training(llm, policy, **EXITS[family])


def beside_the_reference(found, folder, rollouts):
    """The engine's own runner in float64, where exited rows leave the batch and share its cache."""
    backend, config = ReferenceBackend(), EngineConfig(kv_cache_dtype="float32")
    model, ledger = open_model(open_checkpoint(folder), backend, config).load("auto")
    for tensor in [*ledger.vectors, *(weight.data for _, weight in ledger.matrices)]:
        tensor.requires_grad_()
    logprobs = []
    for tokens, choice in zip(rollouts.sequences, rollouts.choices, strict=True):
        runner, first = Runner(model, backend, config, {None: 8}), len(tokens) - 13
        flight = Flight(
            tokens=tokens[:-1],
            start=0,
            tables={None: array("i", range(8))},
            depths=[runner.loops] * first + choice.exit_loops,
            first_wanted=first,
        )
        logits = runner.logits(runner.run([flight])[1])
        logprobs.append((logits / 0.7).log_softmax(-1)[range(12), choice.token_ids])
    loss_of(logprobs).backward()
    ours, theirs = {}, {}
    for index, (binding, weight) in enumerate(ledger.matrices):
        for source, rows in binding.places() if weight.data.grad is not None else ():
            ours[index, source.name] = source.arrange(found[source.name])
            theirs[index, source.name] = weight.data.grad[rows]
    norms = [name for name in ledger.floats if name.endswith("weight")]
    for name, vector in zip(norms, ledger.vectors, strict=True):
        ours[name], theirs[name] = found[name], vector.grad
    return ours, theirs


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3_5"])
def test_no_packing_changes_a_bit(folders, family):
    with LLM(folders[family], max_num_batched_tokens=5) as llm:
        policy, sequences = Policy(llm), [[5], *PROMPTS[1:], random_tokens(2), random_tokens(33)]
        outputs = [run(llm, tokens, greedy(1, prompt_logprobs=0)) for tokens in sequences]
        expected = [chosen_logprobs(x.prompt_logprobs, x.prompt_token_ids) for x in outputs]
        for order in ([0, 1, 2, 3, 4], [4, 2, 2, 0], [3], [0], []):
            found = policy.logprobs([torch.tensor(sequences[index]) for index in order])
            assert lists(found) == [expected[index] for index in order]
            assert all(x.dtype == torch.float32 for x in found)


@pytest.mark.parametrize("cut", [{"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.2}])
def test_a_sampling_mask_renormalises(tiny, cut):
    with engine(tiny, return_sampling_mask=True, kv_cache_dtype="float32") as llm:
        policy, rollouts = Policy(llm, open_reference(tiny)), Rollouts(llm, **cut)
        assert lists(rollouts.scored_by(policy)) == rollouts.logprobs
        assert policy.logprobs(rollouts.sequences, 0.7)[0].tolist() < rollouts.logprobs[0]
        assert_gradients_like_the_modules_own(policy, rollouts)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_5", "gemma4", "phi3"])
def test_lora_training(folders, family):
    model = with_lora(open_reference(folders[family]))
    with engine(folders[family], kv_cache_dtype="float32") as llm:
        policy, base = Policy(llm, model), Rollouts(llm)
        policy.sync()
        assert_gradients_like_the_modules_own(policy, Rollouts(llm))
        assert_on_policy_through_training(llm, policy)
        with model.disable_adapter():
            assert lists(base.scored_by(policy)) == base.logprobs


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_lora_training_over_quantised_weights(tiny, quantization):
    with engine(tiny, quantization=quantization) as llm:
        assert_on_policy_through_training(llm, Policy(llm, with_lora(open_reference(tiny))))


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5_vl"])
def test_a_model_that_sees_trains_on_text(folders, family):
    with engine(folders[family]) as llm:
        assert_on_policy_through_training(llm, Policy(llm))


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral", "gpt2"])
def test_its_own_module_loads_into_transformers(folders, family):
    with engine(folders[family]) as llm:
        theirs, own = open_reference(folders[family]), Policy(llm).model.state_dict()
        assert own.keys() == dict(theirs.named_parameters()).keys()
        assert all(torch.equal(own[name], x) for name, x in theirs.named_parameters())


def test_it_syncs_first_whatever_has_changed(tiny):
    with engine(tiny) as llm, engine(tiny) as other:
        policy = Policy(llm, open_reference(tiny).bfloat16())
        policy.sync()
        nudge(policy.model, only="layers.1.mlp")  # through .data, which no version counter sees
        other.update_weights(policy.model.state_dict())
        rollouts = Rollouts(other)
        assert lists(rollouts.scored_by(policy)) == rollouts.logprobs
        for disturb in (lambda: llm.update_weights(tiny), lambda: llm.sleep(2)):
            disturb()
            assert lists(rollouts.scored_by(policy)) == rollouts.logprobs
        assert llm.fingerprint == other.fingerprint


def test_the_modules_forward_pass_never_runs_and_autocast_changes_nothing(tiny):
    with engine(tiny) as llm:
        policy, rollouts = Policy(llm, open_reference(tiny)), Rollouts(llm)
        for module in policy.model.modules():
            module.forward = None
        expected = take_gradients(policy.model, rollouts.scored_by(policy))
        with torch.autocast("cpu"):
            logprobs = rollouts.scored_by(policy)
            assert lists(logprobs) == rollouts.logprobs
            found = take_gradients(policy.model, logprobs)
        assert all(torch.equal(found[name], x) for name, x in expected.items())


@pytest.mark.parametrize("family", ["gemma4", "granite_hybrid", "ouro"])
def test_recomputation_keeps_less_and_gives_the_same_gradients(folders, family):
    def measure(recompute):
        policy.recompute, kept = recompute, {}

        def keep(tensor):
            if not isinstance(tensor, torch.nn.Parameter):
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            logprobs = policy.logprobs(PROMPTS)
        return sum(kept.values()), take_gradients(policy.model, logprobs)

    with engine(folders[family]) as llm:
        policy = Policy(llm)
        (less, found), (more, expected) = measure(True), measure(False)
        assert less < 0.6 * more and all(torch.equal(found[x], expected[x]) for x in expected)


def test_recomputing_on_other_weights_is_refused(tiny):
    with engine(tiny) as llm:
        policy = Policy(llm, recompute=True)
        logprobs = policy.logprobs(PROMPTS)
        llm.update_weights(nudge(open_reference(tiny)).state_dict())
        with pytest.raises(RuntimeError, match="weights have changed"):
            loss_of(logprobs).backward()
        with pytest.raises(ValueError, match="pass a module"):
            Policy(llm)


@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        ([[5], []], {}, "sequence 1: its length"),
        ([[5, 301]], {}, "token id"),
        ([5, 6], {}, "must be a list"),
        ([[5] * 129], {}, "from 1 to 128"),
        ([[5, 6]], {"temperature": -1}, "temperature"),
        ([[5, 6]], {"completion_lengths": [2]}, "completion length"),
        ([[5, 6]], {"exit_loops": [[2]]}, "exit_loops"),
        ([[5, 6]], {"exit_loops": []}, "0 entries for 1"),
        ([[5, 6]], {"sampling_masks": [[[7]]]}, "position 1 is not in its sampling mask"),
    ],
)
def test_bad_sequences(tiny, sequences, options, message):
    with engine(tiny) as llm, pytest.raises(ValueError, match=message):
        Policy(llm).logprobs(sequences, **options)


def test_modules_and_engines_that_cannot_be_followed(folders, tiny):
    partial = open_reference(tiny)
    del partial.model.layers[1]
    refused = {
        "has no tensor model.layers.1": partial,
        "use_dora": with_lora(open_reference(tiny), use_dora=True),
        "q_norm": open_reference(folders["qwen3"]),
    }
    with engine(tiny) as llm:
        for message, model in refused.items():
            with pytest.raises(ValueError, match=message):
                Policy(llm, model).logprobs(PROMPTS)
    with pytest.raises(ValueError, match="kv_layout"):
        Policy(engine(folders["ouro"], kv_layout="shared"))
