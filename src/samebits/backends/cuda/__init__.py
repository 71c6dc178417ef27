"""The back end for NVIDIA GPUs: Triton kernels over PyTorch's memory."""
