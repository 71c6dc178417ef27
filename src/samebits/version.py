VERSION = "0.3.0"

# The numerics version, which fingerprints name. It moves only when a wrong result is corrected.
NUMERICS = 3
# The latest numerics version that changed cached keys, values or scores. It names disk entries.
CACHE_NUMERICS = 2


VLLM_VERSION = "0.35.0"  # the release whose names and meanings samebits follows
