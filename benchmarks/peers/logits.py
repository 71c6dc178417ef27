"""llama.cpp's logits for rows of tokens.

usage: python logits.py MODEL.gguf TOKENS.npy OUT.npy
"""

import sys

import numpy as np
from llama_cpp import Llama

path, source, target = sys.argv[1:]
rows = np.load(source)
model = Llama(path, n_ctx=rows.shape[1], logits_all=True, verbose=False)
logits = []
for row in rows:
    model.reset()
    model.eval(row.tolist())
    logits.append(model.scores[: len(row)].copy())
np.save(target, np.concatenate(logits))
