"""All that the connector uses of the newest tested vLLM, apart from the hooks that it implements.

A later release is checked against this list at start-up: see `untested.py`. Each key is a module,
or a class as `module:Class`, and its value names what is used of it. A test keeps the list whole.
"""

CONNECTOR = {
    "vllm.config:CacheConfig": """
        cache_dtype enable_prefix_caching mamba_cache_dtype mamba_ssm_cache_dtype use_replayssm""",
    "vllm.config:CompilationConfig": "mode static_forward_context",
    "vllm.config:CompilationMode": "NONE",
    "vllm.config:DeviceConfig": "device_type",
    "vllm.config:KVEventsConfig": "enable_kv_cache_events publisher",
    "vllm.config:KVTransferConfig": """
        is_kv_consumer kv_connector_extra_config kv_load_failure_policy kv_role""",
    "vllm.config:ModelConfig": """
        dtype enable_sleep_mode get_total_num_hidden_layers get_total_num_kv_heads get_vocab_size
        hf_config hf_image_processor_config hf_text_config max_model_len model model_arch_config
        multimodal_config quantization revision supports_multimodal_inputs use_mla""",
    "vllm.config:MultiModalConfig": """
        enable_mm_embeds media_io_kwargs mm_device_do_normalize mm_encoder_attn_dtype
        mm_hasher_algorithm mm_processor_cache_gb mm_processor_cache_type mm_processor_kwargs
        video_pruning_method video_pruning_rate""",
    "vllm.config:ParallelConfig": """
        cp_kv_cache_interleave_size data_parallel_rank_local decode_context_parallel_size
        nnodes_within_dp node_rank prefill_context_parallel_size tensor_parallel_size use_ray
        use_ubatching data_parallel_size pipeline_parallel_size""",
    "vllm.config:SchedulerConfig": """
        disable_chunked_mm_input enable_chunked_prefill long_prefill_token_threshold
        long_prefill_token_threshold_adaptive max_num_batched_tokens max_num_scheduled_tokens
        max_num_seqs""",
    "vllm.config:SpeculativeConfig": "draft_model_config method",
    "vllm.config:StructuredOutputsConfig": "reasoning_parser",
    "vllm.config:VllmConfig": """
        aux_output_config cache_config compilation_config device_config kv_events_config
        kv_transfer_config max_in_flight_tokens model_config num_lookahead_tokens
        num_prefill_lookahead_tokens parallel_config scheduler_config speculative_config
        structured_outputs_config num_speculative_tokens""",
    "vllm.config.aux_output:AuxOutputConfig": "enabled",
    "vllm.config.kv_transfer:KVCacheAccess": "IN_PROCESS REGISTERS",
    "vllm.config.model_arch:ModelArchitectureConfig": "total_num_kv_heads",
    "vllm.distributed.kv_events": "AllBlocksCleared KVCacheEvent MEDIUM_CPU MEDIUM_GPU",
    "vllm.distributed.kv_events:BlockRemoved": "block_hashes group_idx medium",
    "vllm.distributed.kv_events:BlockStored": "block_hashes group_idx medium",
    "vllm.distributed.kv_transfer.kv_connector.v1.base": """
        KVConnectorHandshakeMetadata KVConnectorMetadata KVConnectorWorkerMetadata SupportsHMA""",
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1": """
        _kv_cache_config _kv_transfer_config _vllm_config""",
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorRole": "SCHEDULER",
    "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorTransferResults": """
        failed_recving finished_recving""",
    "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:MultiConnector": """
        _connectors _requests_to_connector""",
    "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:MultiKVConnectorMetadata": """
        metadata""",
    "vllm.distributed.parallel_state": "get_pp_group get_tp_group",
    "vllm.distributed.parallel_state:GroupCoordinator": "broadcast_object rank_in_group world_size",
    "vllm.engine.protocol:EngineClient": "generate renderer vllm_config",
    "vllm.entrypoints.generate.base.serving:GenerateBaseServing": "engine_client",
    "vllm.entrypoints.serve": "create_error_response",
    "vllm.logprobs": "Logprob",
    "vllm.lora.request:LoRARequest": "lora_int_id lora_name lora_path",
    "vllm.model_executor.layers.attention": "Attention MLAAttention",
    "vllm.model_executor.layers.attention_layer_base:AttentionLayerBase": "get_attn_backend",
    "vllm.model_executor.layers.mamba.mamba_utils": "get_conv_state_layout",
    "vllm.multimodal.inputs:MultiModalFeatureSpec": "identifier mm_position",
    "vllm.multimodal.inputs:PlaceholderRange": "length offset",
    "vllm.outputs:CompletionOutput": "finish_reason logprobs stop_reason token_ids",
    "vllm.outputs:RequestOutput": """
        finished lora_request metrics num_cache_creation_tokens num_cached_tokens outputs""",
    "vllm.renderers:BaseRenderer": "tokenizer",
    "vllm.sampling_params:RequestOutputKind": "DELTA",
    "vllm.sampling_params:SamplingParams": """
        allowed_token_ids bad_words detokenize extra_args frequency_penalty max_tokens min_tokens n
        output_kind presence_penalty prompt_logprobs repetition_detection seed stop watermarking""",
    "vllm.v1.attention.backend:AttentionBackend": "get_name",
    "vllm.v1.core.block_pool:BlockPool": """
        blocks cache_full_blocks enable_caching evict_blocks free_blocks
        get_cached_block get_new_blocks get_num_free_blocks hash_block_size null_block touch""",
    "vllm.v1.core.kv_cache_manager": "KVCacheManager",
    "vllm.v1.core.kv_cache_manager:KVCacheBlocks": "get_block_ids",
    "vllm.v1.core.kv_cache_utils": "BlockHash",
    "vllm.v1.core.kv_cache_utils:KVCacheBlock": "block_hash block_id ref_cnt",
    "vllm.v1.core.sched.output:CachedRequestData": "new_block_ids",
    "vllm.v1.core.sched.output:KVConnectorBlockState": "get_block_ids",
    "vllm.v1.core.sched.output:NewRequestData": "block_ids num_computed_tokens req_id",
    "vllm.v1.core.sched.output:SchedulerOutput": """
        finished_req_ids kv_connector_block_state num_scheduled_tokens preempted_req_ids
        has_sync_kv_loads scheduled_cached_reqs scheduled_new_reqs total_num_scheduled_tokens""",
    "vllm.v1.core.single_type_kv_cache_manager": """
        FullAttentionManager MambaManager SlidingWindowManager""",
    "vllm.v1.core.single_type_kv_cache_manager:ChunkedLocalAttentionManager.Params": """
        attention_chunk_size""",
    "vllm.v1.core.single_type_kv_cache_manager:MambaManager.Params": """
        num_prefill_checkpoint_blocks num_speculative_blocks""",
    "vllm.v1.core.single_type_kv_cache_manager:SlidingWindowManager.Params": """
        extra_retained_tokens sliding_window""",
    "vllm.v1.engine.detokenizer:IncrementalDetokenizer": """
        from_new_request get_next_output_text num_output_tokens update""",
    "vllm.v1.engine.exceptions": "EngineDeadError",
    "vllm.v1.kv_cache_interface": "MLAAttentionSpec",
    "vllm.v1.kv_cache_interface:AttentionSpec": """
        kv_quant_mode max_tp_shards num_head_slots num_heads state_content_bytes""",
    "vllm.v1.kv_cache_interface:ComponentSpec": "max_tp_shards",
    "vllm.v1.kv_cache_interface:KVCacheConfig": "kv_cache_groups kv_cache_layout num_blocks",
    "vllm.v1.kv_cache_interface:KVCacheGroup": """
        block_size dcp_sharded enable_kv_transfer host_resident kv_cache_specs layer_names
        manager_cls manager_config prefix_cacheable""",
    "vllm.v1.kv_cache_interface:KVCacheSpec": "tokens_per_state",
    "vllm.v1.kv_cache_interface:KVQuantMode": "FP8_PER_TENSOR NONE NVFP4 NVFP4_DS_MLA",
    "vllm.v1.kv_cache_interface:MambaSpec": """
        components shapes split state_content_size_bytes tp_replicated""",
    "vllm.v1.kv_cache_interface:ManagerConfig": "params",
    "vllm.v1.metrics.stats:PrefillStats": "num_cached_tokens num_local_cached_tokens",
    "vllm.v1.outputs:KVConnectorOutput": "finished_recving kv_connector_worker_meta",
    "vllm.v1.request:Request": """
        _all_token_ids block_hashes cache_salt kv_transfer_params lora_request max_tokens
        mm_features num_computed_tokens num_prompt_tokens prefill_stats prompt_embeds
        prompt_token_ids request_id sampling_params all_token_ids
        use_structured_output num_output_tokens num_tokens status""",
    "vllm.v1.request:RequestStatus": "RUNNING WAITING_FOR_REMOTE_KVS",
    "vllm.v1.structured_output:StructuredOutputManager": "accept_tokens",
}

_OFFLOADING = "vllm.distributed.kv_transfer.kv_connector.v1.offloading"

OFFLOADING = {
    f"{_OFFLOADING}.common:OffloadingConnectorMetadata": "jobs_to_flush",
    f"{_OFFLOADING}.scheduler:OffloadingConnectorScheduler": """
        _current_batch_write_candidate_block_ids""",
    f"{_OFFLOADING}.worker:OffloadingConnectorWorker": "worker",
    f"{_OFFLOADING}_connector:OffloadingConnector": "connector_scheduler connector_worker",
    "vllm.v1.kv_offload.base:OffloadingWorker": "wait",
}
"""What `offloading.py` uses. Only an engine that has an `OffloadingConnector` needs it."""
