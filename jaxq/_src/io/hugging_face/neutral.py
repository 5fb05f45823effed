"""The settings and tensors that are known to leave a stored weight's value alone."""

import re

_KEYS = {
    "who wrote it, and how to run it": """
        quant_method producer provider autoround_version meta version backend dequantize
        run_compressed use_optimized_inference use_exllama disable_exllama exllama_config
        use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len modules_to_fuse
        model_name_or_path model_file_base_name quantization_status global_compression_ratio
        registry_requires_subclass torch_dtype dtype device pack_impl offload_to_disk
        offload_to_disk_path llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight
        bnb_4bit_compute_dtype full_precision_matrix_mult quant_library orig_dtype
    """,
    "which layers are quantized, which the tensors tell too": """
        lm_head ignore ignored_layers exclude_modules targets modules_to_not_convert
        modules_to_convert modules_in_block_to_quantize block_name_to_quantize quant_block_list
        to_quant_block_names supported_types llm_int8_skip_modules packed_modules_mapping
        skip_vision moe_sparsity_config
    """,
    "activations and caches": """
        activation_scheme activation_scale_ub input_activations output_activations act_bits
        act_data_type act_group_size act_sym act_dynamic llm_int8_threshold kv_cache_scheme
        kv_cache_quant_algo static_kv_dtype static_kv_granularity static_attention_dtype
        static_attention_granularity attention_input_activations use_rms_norm rms_norm_eps
        with_input_scale act_per_tensor activation kv_cache_dtype kv_cache_quantized_layers
        kv_cache_schema_version kv_cache_deployment_supported
    """,
    "how the codes were chosen": """
        dataset tokenizer batch_size nsamples seqlen model_seqlen pad_token_id damp_percent
        damp_auto_increment true_sequential static_groups act_group_aware hyb_act desc_act
        actorder mse v2 v2_alpha gptaq gptaq_alpha cache_block_outputs
        module_name_preceding_first_block observer observer_kwargs iters lr minmax_lr amp
        enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input enable_alg_ext
        enable_torch_compile disable_opt_rtn gradient_accumulate_steps low_gpu_mem_usage
        train_bs n_samples enable_full_range use_quant_input scale_dtype zp_dtype
    """,
}
NEUTRAL_KEYS = frozenset(key for keys in _KEYS.values() for key in keys.split())

# The last names of a quantized layer's other tensors: biases, and the scales of activations.
NEUTRAL_PARTS = re.compile(
    r"\w*bias|scale_input|qscale_act|(input|output)_quantizer\._amax"
    r"|\w+_proj_(input|activation)_scale"  # Those of fused experts.
    r"|(input|output|activation|act|q|k|v|kv|prob)_(global_)?(scale|scale_bits|scale_ub|zero_point|amax)"
)
