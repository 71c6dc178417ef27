"""Quantised safetensors: GPTQ, AWQ, compressed-tensors, FP8 and MXFP4."""
