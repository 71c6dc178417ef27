import os

# Before anything imports huggingface_hub, which reads it once. TRL obeys it too.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
