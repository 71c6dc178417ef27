"""Quantised safetensors: GPTQ, AWQ, compressed-tensors, FP8, NVFP4, MXFP4 and MXFP8."""
