"""MiniLM on texts of mixed length, beside sentence-transformers and ONNX Runtime in float32."""

import argparse
import random
import statistics
from functools import partial

import numpy as np
import onnxruntime
from common import HERE, alternate, ratio, seconds_of
from huggingface_hub import hf_hub_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer

from samebits import LLM
from samebits.util.host import usable_cores

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
BATCH_SIZES = (1, 8, 32)


def mixed_texts(count):
    """Texts of 4 to 180 words, spread evenly on a log scale: queries, sentences and passages."""
    words, chance = (HERE / "prompts/prose.txt").read_text().split(), random.Random(0)
    lengths = [int(4 * 45 ** chance.random()) for _ in range(count)]
    return [" ".join(words[chance.randrange(len(words) - n) :][:n]) for n in lengths]


def onnx_embedder():
    """An ONNX Runtime embedder that sorts by length before batching, as sentence-transformers does."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    path = hf_hub_download(EXPORT, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding(), tokenizer.enable_truncation(256)

    def embed(texts, batch_size):
        encoded, out = [x.ids for x in tokenizer.encode_batch(texts)], np.empty((len(texts), 384))
        order = np.argsort(list(map(len, encoded)))
        for batch in np.split(order, range(batch_size, len(texts), batch_size)):
            ids = np.zeros((len(batch), len(encoded[batch[-1]])), np.int64)
            for row, index in enumerate(batch):
                ids[row, : len(encoded[index])] = encoded[index]
            mask = (ids > 0).astype(np.int64)
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            out[batch] = np.einsum("btd,bt->bd", session.run(None, feed)[0], mask.astype("f"))
        return out / np.linalg.norm(out, axis=1, keepdims=True)

    return embed


def check_scores(texts):
    with LLM(RERANKER) as llm:
        ours = [x.outputs.score for x in llm.score(texts[0], texts, use_tqdm=False)]
    theirs = CrossEncoder(RERANKER, device="cpu").predict([(texts[0], text) for text in texts])
    print(f"The reranker's scores are within {abs(theirs - ours).max():.1e} of CrossEncoder's")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    texts, llm = mixed_texts(given.texts), LLM(MODEL)
    peers = {
        "sentence-transformers": SentenceTransformer(MODEL, device="cpu").encode,
        "ONNX Runtime": onnx_embedder(),
    }
    outputs = llm.embed(texts, use_tqdm=False)
    ours = np.array([output.outputs.embedding for output in outputs])
    print(f"{len(texts)} texts, {sum(len(x.prompt_token_ids) for x in outputs)} tokens")
    contestants = {"samebits": partial(seconds_of, partial(llm.embed, use_tqdm=False), texts)}
    for name, embed in peers.items():
        error = abs(embed(texts, batch_size=8) - ours).max()
        best = min(BATCH_SIZES, key=lambda size: seconds_of(partial(embed, batch_size=size), texts))
        print(f"{name}: within {error:.1e} of samebits, and fastest in batches of {best}")
        contestants[name] = partial(seconds_of, partial(embed, batch_size=best), texts)
    seconds = alternate(contestants, given.rounds)
    for name, own in seconds.items():
        speed, lead = len(texts) / statistics.median(own), ratio(own, seconds["samebits"])
        print(f"{name}: {speed:.0f} texts a second; samebits is {lead:.2f} times as fast")
    check_scores(texts[:40])


if __name__ == "__main__":
    main()
