VERSION = "0.2.0"

# The fingerprint names this, and not the release. It moves only when a wrong result is corrected.
NUMERICS = 2
