"""The pooling routes, against the library."""

import base64
import json

import pytest
from support.pooling import MINILM, RERANKER, TEXTS
from support.serving import Server

from samebits import LLM, PoolingParams
from samebits.batch.run import run_batch
from samebits.config import EngineConfig
from samebits.server.options import ServerOptions


def served(model):
    @pytest.fixture(scope="module")
    def both():
        with Server(model) as server, LLM(model) as llm:
            yield server, llm

    return both


embedder, reranker = map(served, (MINILM, RERANKER))


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 7}])
def test_the_openai_client(embedder, options):
    server, llm = embedder
    expected = llm.embed(TEXTS, PoolingParams(dimensions=options.get("dimensions")), use_tqdm=False)
    tokens = [output.prompt_token_ids for output in expected]
    for given, count in ((TEXTS, 5), (tokens, 5), (TEXTS[0], 1), (tokens[0], 1)):
        reply = server.client.embeddings.create(model="m", input=given, **options)
        assert [x.embedding for x in reply.data] == [x.outputs.embedding for x in expected[:count]]
        assert reply.usage.prompt_tokens == sum(map(len, tokens[:count]))


def test_more_inputs_than_run_at_once_come_in_order(embedder):
    server, llm = embedder
    texts = [f"text {number}" for number in range(300)]
    found = server.json("/v1/embeddings", {"input": texts})["data"]
    assert [x["embedding"] for x in found] == [x.outputs.embedding for x in llm.embed(texts)]


def test_pooling_gives_a_row_for_each_token(embedder):
    server, llm = embedder
    [expected] = llm.encode(TEXTS[0], pooling_task="token_embed")
    body = {"input": TEXTS[0], "task": "token_embed"}
    assert server.json("/pooling", body)["data"][0]["data"] == expected.outputs.data.tolist()
    packed = server.json("/pooling", body | {"encoding_format": "base64"})["data"][0]["data"]
    assert base64.b64decode(packed) == expected.outputs.data.tobytes()


@pytest.mark.parametrize("model", ["embedder", "reranker"])
def test_score_and_rerank(model, request):
    server, llm = request.getfixturevalue(model)
    documents = [*TEXTS[:0:-1], TEXTS[1]]
    scores = [output.outputs.score for output in llm.score(TEXTS[0], documents)]
    for path, a, b in (("/score", "queries", "documents"), ("/v1/score", "text_1", "text_2")):
        assert [
            x["score"] for x in server.json(path, {a: TEXTS[0], b: documents})["data"]
        ] == scores
    body = {"query": TEXTS[0], "documents": [{"text": x} for x in documents], "top_n": 2}
    best = [
        {"index": i, "relevance_score": max(scores), "document": {"text": TEXTS[1]}} for i in (3, 4)
    ]
    for version in ("", "/v1", "/v2"):
        assert server.json(f"{version}/rerank", body)["results"] == best


def test_classify(reranker):
    server, llm = reranker
    [found], [expected] = server.json("/classify", {"input": "a"})["data"], llm.classify("a")
    probs = expected.outputs.probs
    assert found == {"index": 0, "label": "LABEL_0", "probs": probs, "num_classes": 1}


@pytest.mark.parametrize(
    ("path", "body", "error"),
    [
        ("/v1/embeddings", {"input": ["a", "a " * 300]}, "would cut it to fit (input 1)"),
        ("/v1/embeddings", {"input": []}, "the prompt is empty"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "from 1 to 2048"),
        ("/v1/embeddings", {}, "either input or messages"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "fp8"}, "embed_dtype is not supported"),
        ("/pooling", {"input": ["a " * 250] * 200, "task": "token_embed"}, "values in the resp"),
        ("/classify", {"input": "a"}, "cannot classify"),
        ("/score", {"queries": "a", "documents": "b", "instruction": "c"}, "instruction is not"),
        (
            "/rerank",
            {"query": "a", "documents": [1]},
            "documents: Input should be a list of strings",
        ),
        ("/v1/completions", {"prompt": "a"}, "can only embed"),
    ],
)
def test_refusals(embedder, path, body, error):
    status, _, text = embedder[0].fetch(path, body)
    assert status == 400 and error in text


@pytest.mark.full
def test_a_batch_file_resumes_with_the_same_results(embedder, tmp_path):
    bodies = {
        "/v1/embeddings": {"input": TEXTS[:2]},
        "/score": {"queries": TEXTS[0], "documents": TEXTS[1:]},
        "/v2/rerank": {"query": TEXTS[0], "documents": TEXTS[1:]},
    }
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = (json.dumps({"custom_id": x, "url": x, "body": body}) for x, body in bodies.items())
    source.write_text("\n".join(lines))
    run_batch(MINILM, EngineConfig(), ServerOptions(), source, target)
    target.write_bytes(target.read_bytes()[:-20])
    run_batch(MINILM, EngineConfig(), ServerOptions(), source, target)
    for line, (url, body) in zip(target.read_text().splitlines(), bodies.items(), strict=True):
        key, found = "results" if "rerank" in url else "data", json.loads(line)["response"]["body"]
        assert found[key] == embedder[0].json(url, body)[key]


def test_another_tokenizers_ids_are_refused_with_the_way_out(embedder):
    server, llm = embedder
    body = {"input": [[9906, 1917]]}  # "Hello world", as LangChain sends it by default
    status, _, text = server.fetch("/v1/embeddings", body)
    assert status == 400 and "check_embedding_ctx_length=False" in text
    [found] = server.json("/v1/embeddings", body | {"add_special_tokens": False})["data"]
    assert found["embedding"] == llm.embed(body["input"])[0].outputs.embedding


def test_a_query_and_its_documents_are_cut_to_their_own_limits(reranker):
    server, llm = reranker
    body = {"query": "how many people live there", "documents": ["many people live in the city"]}
    [found] = server.json("/rerank", body | {"max_tokens_per_query": 2, "max_tokens_per_doc": 3})[
        "results"
    ]
    assert found["relevance_score"] == llm.score("how many", "many people live")[0].outputs.score
