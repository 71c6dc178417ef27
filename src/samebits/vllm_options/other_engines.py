"""llama.cpp's and Ollama's spellings. They are not accepted, but an error names the right one."""

# Each option here, with the other engines' names for it.
_OPTIONS = {
    "model": "m hf hfr hf_repo model_url",
    "max_model_len": "c ctx_size num_ctx n_ctx context_length",
    "max_num_seqs": "np parallel num_parallel",
    "max_num_batched_tokens": "b ub batch_size ubatch_size num_batch",
    "threads": "t tb threads_batch num_thread n_threads",
    "device": "ngl n_gpu_layers gpu_layers num_gpu dev",
    "kv_cache_dtype": "ctk ctv cache_type_k cache_type_v",
    "map_weights": "mmap no_mmap use_mmap",
    "kv_cache_dir": "slot_save_path prompt_cache",
    "speculative_config": "md model_draft draft draft_max spec_type",
    "lora_modules": "lora lora_scaled",
    "pooler_config": "pooling",
    "chat_template": "chat_template_file",
    "default_chat_template_kwargs": "chat_template_kwargs think",
    "served_model_name": "a alias",
    "ssl_keyfile": "ssl_key_file",
    "ssl_certfile": "ssl_cert_file",
    "root_path": "api_prefix",
    "unload_after": "keepalive keep_alive sleep_idle_seconds",
    "memory": "models_max max_loaded_models",
    "config": "models_preset models_dir",
    "system": "sys system_prompt",
    "seed": "s",
    "raw": "no_cnv no_conversation",
}
# A server has these only as defaults for its requests.
_SAMPLING = {
    "temperature": "temp",
    "max_tokens": "predict n_predict num_predict",
    "repetition_penalty": "repeat_penalty",
    "thinking_token_budget": "reasoning_budget",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
}
_REQUEST = {"stop": "reverse_prompt", "structured_outputs": "j json_schema grammar format"}

SYNONYMS = {
    name: (option, *also)
    for options, also in ((_OPTIONS | _REQUEST, ()), (_SAMPLING, ("override_generation_config",)))
    for option, names in options.items()
    for name in (*names.split(), option)
}
NEEDLESS = "jinja fa flash_attn cb cont_batching metrics embedding embeddings rerank reranking"
ADVICE = dict.fromkeys(NEEDLESS.split(), "samebits needs no option for that") | dict.fromkeys(
    ("p", "prompt", "f", "file"), "`samebits generate MODEL PROMPT` also reads standard input"
)
COMMANDS = {
    "run": "`samebits chat MODEL` talks with a model, and `samebits generate` answers one prompt",
    "ps": "a server's /v1/models says which models are loaded",
    "stop": "`samebits serve --unload-after 10m` unloads idle models",
    "create": "`samebits serve --config FILE.yaml` gives a model a name and options",
    "download": "`samebits pull MODEL` downloads a model",
    "remove": "`samebits rm MODEL` deletes a model",
}
