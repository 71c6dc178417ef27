"""`samebits verify`."""

import logging
import sys

from ..config import EngineConfig
from .flags import EngineFlags, ModelName, engine_config

# verify chooses every other option itself.
MODEL_OPTIONS = """
    revision download_dir tokenizer chat_template hf_overrides generation_config dtype seed
    max_logprobs max_model_len load_format quantization device threads gpu_memory_utilization
    num_loops kv_layout initial_state kv_cache_dtype speculative_config language_model_only
    mm_processor_kwargs override_generation_config default_chat_template_kwargs map_weights
    weights_memory_bytes prepared_dir prepared_dir_bytes mmproj tensor_parallel_size
    pipeline_parallel_size rank_launcher master_addr
"""


def verify(
    model: ModelName | None = None,
    /,
    *,
    url: str | None = None,
    api_key: str | None = None,
    engine: EngineFlags = None,
) -> None:
    """Check that scheduling changes no answer. Exits with 1 if any bit differs, or if a check
    shows nothing.

    Parameters
    ----------
    model
        A Hub id or a folder. With --url, the served name; default: the first that is listed.
    url
        Check this OpenAI-style server from outside, in place of loading a model.
    api_key
        For --url. Default: OPENAI_API_KEY.
    """
    from ..tools.endpoint import Endpoint
    from ..tools.verify.local import verify_model
    from ..tools.verify.remote import verify_server

    defaults = vars(EngineConfig())
    given = {name: x for name, x in vars(engine_config(engine)).items() if x != defaults[name]}
    if refused := given.keys() - set(() if url else MODEL_OPTIONS.split()):
        reason = "the server has its own" if url else "it chooses the schedules itself"
        raise ValueError(f"verify takes no --{min(refused).replace('_', '-')}: {reason}")
    if url:
        findings = verify_server(Endpoint(url, model, api_key))
    elif model:
        logging.getLogger("samebits").setLevel(logging.WARNING)  # it loads many times
        findings = verify_model(model, given, given.pop("speculative_config", None))
    else:
        raise ValueError("give a model, or a server's --url")

    print(f"{'check':<26}{'same bits':<11}{'tokens':<8}what acted", flush=True)
    problems = []
    for x in findings:
        same = f"{x.compared - len(x.differences)} of {x.compared}"
        print(f"{x.check:<26}{same:<11}{x.tokens:<8}{x.acted}", flush=True)
        if x.problem:
            problems.append(x.problem)
    print("", *problems or ["No answer changed."], sep="\n")
    sys.exit(1 if problems else 0)
