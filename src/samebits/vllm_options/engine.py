"""vLLM's engine arguments, up to its release 0.35, with those of earlier ones that scripts use."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from ..util.fields import decoded
from .table import LIST, SWITCH, VALUE, KeywordTable, each

_COMPILING = (
    each(
        SWITCH,
        """enforce_eager enable_flashinfer_autotune monokernel disable_cascade_attn use_fp64_gumbel
        disable_custom_all_reduce use_replayssm fail_on_environ_validation""",
    )
    | each(
        VALUE,
        """compilation_config optimization_level performance_mode max_cudagraph_capture_size
        max_seq_len_to_capture kernel_config ir_op_priority attention_config attention_backend
        linear_backend model_impl gdn_prefill_backend kda_prefill_backend kda_decode_backend
        sparse_indexer_topk_backend guided_decoding_backend reasoning_parser
        reasoning_parser_plugin""",
    )
    | each(LIST, "cudagraph_capture_sizes cuda_graph_sizes")
)
_LOADING = (
    each(SWITCH, "trust_remote_code use_tqdm_on_load shuffle_safetensors_files")
    | each(SWITCH, "allow_deprecated_quantization")
    | each(
        VALUE,
        """hf_token code_revision max_parallel_loading_workers pt_load_map_location
        safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
        renderer_num_workers tokenizer_pool_size""",
    )
    | each(LIST, "ignore_patterns served_model_name")
)
_SCHEDULING = each(
    SWITCH,
    """async_scheduling scheduler_reserve_full_isl long_prefill_token_threshold_adaptive
    disable_async_output_proc use_v2_block_manager multi_step_stream_outputs""",
) | each(
    VALUE,
    """async_scheduling_depth max_num_scheduled_tokens max_num_active_seqs max_num_queued_reqs
    max_num_queued_tokens stream_interval
    cache_aware_admission_window cache_aware_admission_threshold
    num_scheduler_steps num_lookahead_slots scheduler_delay_factor shutdown_timeout
    watchdog_config""",
)
_MEMORY = (
    each(
        SWITCH,
        """enable_extensible_kv_cache disable_hybrid_kv_cache_manager enable_sleep_mode
        sleep_mode_offload_cudagraph enable_cumem_allocator enable_nccl_comm_suspend
        enable_shm_tensor_arena kv_sharing_fast_prefill swa_bounded_replay calculate_kv_scales
        checkpoint_prepare_on_startup enable_mamba_shared_prefix_checkpoint
        enable_mamba_cache_stochastic_rounding""",
    )
    | each(
        VALUE,
        """cpu_offload_gb offload_backend offload_group_size offload_num_in_group
        offload_prefetch_step kv_offloading_size kv_offloading_backend prefix_caching_hash_algo
        prefix_cache_retention_interval prefix_match_unit max_num_inflight_kv_loads
        max_async_kv_loads_per_step sleep_mode_backend mamba_config mamba_cache_dtype
        mamba_ssm_cache_dtype mamba_cache_mode mamba_block_size mamba_backend mamba_prefill_backend
        mamba_ssu_algorithm mamba_cache_philox_rounds replayssm_buffer_len""",
    )
    | each(LIST, "cpu_offload_params offload_params sleep_preserve_parameter_names")
)
_LOGGING = (
    each(
        SWITCH,
        """disable_log_stats enable_log_requests disable_log_requests aggregate_engine_logging
        kv_cache_metrics cudagraph_metrics enable_layerwise_nvtx_tracing enable_mfu_metrics
        enable_logging_iteration_details jit_monitor_verbose ray_workers_use_nsight""",
    )
    | each(
        VALUE,
        """log_level logging_config profiler_config otlp_traces_endpoint kv_cache_metrics_sample
        show_hidden_metrics_for_version per_request_spec_decode_metrics custom_histogram_buckets
        jit_monitor_mode""",
    )
    | each(LIST, "collect_detailed_traces")
)
# These options tune features that are refused below, or that work another way here.
_OF_PARALLELISM = (
    each(
        SWITCH,
        """enable_expert_parallel enable_ep_weight_filter enable_elastic_ep enable_eplb enable_dbo
        enable_hc_sp enable_batch_sharded_sampling disable_nccl_for_dp_synchronization
        dcp_q_replicate numa_bind enable_fault_tolerance""",
    )
    | each(
        VALUE,
        """distributed_executor_backend master_port distributed_timeout_seconds
        cpu_distributed_timeout_seconds dcp_comm_backend dcp_kv_cache_interleave_size
        cp_kv_cache_interleave_size data_parallel_address data_parallel_rpc_port
        data_parallel_backend data_parallel_coordinator_startup_timeout_seconds dp_sync_interval
        moe_backend all2all_backend elastic_ep_max_dp_size eplb_config expert_placement_strategy
        ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
        pp_microbatch_min_tokens fault_tolerance_config""",
    )
    | each(LIST, "numa_bind_nodes numa_bind_cpus")
)
_OF_LORA = (
    each(
        SWITCH,
        """enable_lora fully_sharded_loras enable_lora_embedding_modules
        enable_tower_connector_lora
        specialize_active_lora enable_mixed_moe_lora_format enable_moe_shared_loras""",
    )
    | each(
        VALUE,
        """max_expert_lora_rank max_cpu_loras lora_dtype
        lora_split_k_reduction max_lora_cls_labels""",
    )
    | each(LIST, "lora_target_modules")
)
_OF_OTHER_MODELS = (
    each(
        SWITCH,
        """enable_mm_embeds interleave_mm_strings skip_mm_profiling mm_device_do_normalize
        enable_mm_processor_stats disable_mm_preprocessor_cache""",
    )
    | each(
        VALUE,
        """allowed_local_media_path media_io_kwargs
        mm_processor_cache_gb mm_processor_cache_type mm_processor_device mm_hasher_algorithm
        mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_encoder_tp_mode
        mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin mm_tensor_ipc
        mm_ipc_gpu_memory_gb video_pruning_rate video_pruning_method
        ec_manager_config engram_config""",
    )
    | each(LIST, "allowed_media_domains kv_cache_dtype_skip_layers")
)


def _only_names_parsers(config: Any) -> bool:
    names = ("backend", "reasoning_parser", "reasoning_parser_plugin", "disable_fallback")
    return isinstance(config, Mapping) and all(x in names or not config[x] for x in config)


_NEUTRAL = (
    each(
        (1,),
        """data_parallel_size data_parallel_size_local
        decode_context_parallel_size prefill_context_parallel_size nnodes""",
    )
    | each((0,), "node_rank data_parallel_rank data_parallel_start_rank")
    | each(
        (False,),
        """skip_tokenizer_init enable_prompt_embeds disable_sliding_window tokens_only
        enable_return_routed_experts enable_trace_replay mm_encoder_only
        data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb
        guided_decoding_disable_any_whitespace""",
    )
    | each(
        ("", {}),
        """model_weights hf_config_path model_class_overrides rope_scaling
        rope_theta quantization_config model_loader_extra_config
        scheduler_cls worker_extension_cls io_processor_plugin additional_config
        reasoning_config watermark_config diffusion_config aux_output_config default_mm_loras
        kv_transfer_config kv_events_config ec_transfer_config ec_events_config
        weight_transfer_config speculative_model num_speculative_tokens""",
    )
    | each(([],), "logits_processors masked_token_ids device_ids")
    | each(("auto", "hf"), "tokenizer_mode config_format")
    | {
        "task": ("auto", "generate"),
        "worker_cls": ("auto",),
        "structured_outputs_config": (_only_names_parsers,),
    }
)
_ADVICE = (
    each("use `samebits serve --replicas`", "data_parallel_size data_parallel_size_local")
    | each("rank_launcher starts the ranks on all nodes", "nnodes")
    | each("give it in hf_overrides", "rope_scaling rope_theta")
    | each("give it in speculative_config", "speculative_model num_speculative_tokens")
    | each("images come as data: URLs", "allowed_local_media_path allowed_media_domains")
    | {
        "hf_token": "set HF_TOKEN",
        "task": "use runner and convert",
        "device_ids": "set CUDA_VISIBLE_DEVICES",
        "cpu_offload_gb": "on a CPU, weights_memory_bytes leaves experts on disk",
        "kv_transfer_config": "use `samebits serve --prefill-replicas`",
        "quantization": "those round 16-bit weights as they load; quantised ones need no option",
        "kv_cache_dtype": "auto is float16",
        "mamba_ssm_cache_dtype": "recurrent states are always float32",
        "load_format": "auto reads safetensors and GGUF",
    }
)

_SAME_AS_DEFAULT = {
    "max_model_len": ("-1", "auto"),
    "quantization": (
        *("none", "null", ""),
        # These values only name the checkpoint's own format.
        *("gguf", "gptq", "gptq_marlin", "awq", "awq_marlin", "compressed-tensors", "mxfp4"),
        *("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed"),
    ),
    "kv_cache_dtype": ("float16",),
    "tokenizer_revision": ("",),
    "load_format": ("hf", "gguf", "safetensors", "fastsafetensors", "runai_streamer"),
}
_SPECULATION_KEYS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}


def _translate(given: dict[str, Any]) -> dict[str, Any]:
    for name, values in _SAME_AS_DEFAULT.items():
        if name in given and str(given[name]).lower() in values:
            given[name] = None
    if given.get("kv_cache_dtype") in ("int8", "int8_per_token_head"):
        given["kv_cache_dtype"] = "int8"
        for name in filter(given.get, ("calculate_kv_scales", "kv_cache_dtype_skip_layers")):
            raise ValueError(
                f"{name} cannot go with an int8 cache, in which each position of each layer has "
                "scales of its own"
            )
    sizes = {
        "max_model_len",
        "max_num_batched_tokens",
        "kv_cache_memory_bytes",
        "kv_cache_dir_bytes",
        "max_cache_bytes",
        "record_bytes",
        "weights_memory_bytes",
        "prepared_dir_bytes",
    }
    for name in given.keys() & sizes:
        given[name] = _size(given[name])
    if str(given.get("dtype")).startswith("torch."):
        given["dtype"] = str(given["dtype"]).removeprefix("torch.")
    if given.get("task") in ("embed", "embedding", "classify", "score", "reward"):
        del given["task"]
        _add(given, "runner", "pooling")
    _add(given, "num_blocks", given.pop("num_gpu_blocks_override", None))
    keys = {key: decoded(given.pop(name, None)) for name, key in _SPECULATION_KEYS.items()}
    _add(given, "speculative_config", keys if any(keys.values()) else None)
    return given


def _add(given: dict[str, Any], name: str, value: Any) -> None:
    if value is not None:
        if given.get(name) is not None:
            raise ValueError(f"{name} is given twice, once in vLLM's other spelling")
        given[name] = value


def _size(value: Any) -> Any:
    """A size with a suffix, as in vLLM: 1k is 1000 and 1K is 1024, and only the first kind may have
    a fraction.
    """
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])", str(value)):
        base, unit = (1000, match[2]) if match[1] else (1024, match[4].lower())
        return int(Fraction(match[1] or match[3]) * base ** ("kmgt".index(unit) + 1))
    return value


ENGINE = KeywordTable(
    noun="engine option",
    ignored=(_COMPILING | _LOADING | _SCHEDULING | _MEMORY | _LOGGING)
    | (_OF_PARALLELISM | _OF_LORA | _OF_OTHER_MODELS)
    | each(SWITCH, "enable_auto_tool_choice enable_reasoning")
    | each(VALUE, "tool_call_parser tool_parser_plugin"),
    neutral=_NEUTRAL,
    advice=_ADVICE,
    translate=_translate,
    none_is_default=True,
)


def rename_activation(given: dict[str, Any]) -> dict[str, Any]:
    for older in ("normalize", "activation", "softmax"):
        _add(given, "use_activation", given.pop(older, None))
    return given


def _translate_pooler(given: dict[str, Any]) -> dict[str, Any]:
    _add(given, "pooling_type", given.pop("seq_pooling_type", None))
    return rename_activation(given)


POOLER = KeywordTable(
    noun="pooler_config key",
    neutral=each((False,), "enable_chunked_processing")
    | each(("ALL",), "tok_pooling_type")
    | each((None,), "task max_embed_len logit_bias logit_mean logit_sigma")
    | each((None,), "step_tag_id returned_token_ids"),
    translate=_translate_pooler,
)

# No draft can change an answer, so neither can the way that it is made.


def _translate_speculation(given: dict[str, Any]) -> dict[str, Any]:
    given = {name.replace("-", "_"): x for name, x in given.items()}
    if str(given.get("method")).endswith("_mtp"):  # vLLM has such a name for each family
        given["method"] = "mtp"
    return given


SPECULATION = KeywordTable(
    noun="speculative_config key",
    ignored=each(
        VALUE,
        """enforce_eager max_model_len disable_by_batch_size disable_padded_drafter_batch
        disable_logprobs attention_backend quantization kv_cache_dtype draft_sample_method
        num_speculative_tokens_per_batch_size""",
    ),
    neutral=each((1,), "draft_tensor_parallel_size") | each(("",), "revision code_revision"),
    advice={"method": "every method gives the same answers"},
    translate=_translate_speculation,
    none_is_default=True,
)
