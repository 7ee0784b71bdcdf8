"""The names that this package uses from the newest tested vLLM, in the connector's format.

Importing this module refuses a later vLLM release that lacks any of them.
"""

from kvrelay_connector.adapter.untested import missing_names
from kvrelay_connector.adapter.vllm_versions import refuse_if_lacking

EXPERTS = {
    "vllm.config": "get_current_vllm_config set_current_vllm_config",
    "vllm.config:CompilationConfig": "ir_enable_torch_wrap static_all_moe_layers",
    "vllm.config:KernelConfig": "ir_op_priority",
    "vllm.config:LoadConfig": "load_format",
    "vllm.config:ModelConfig": "enforce_eager",
    "vllm.config:ParallelConfig": "enable_eplb enable_expert_parallel",
    "vllm.config:SchedulerConfig": "max_num_batched_tokens",
    "vllm.config:VllmConfig": "kernel_config load_config lora_config",
    "vllm.distributed": """
        ensure_model_parallel_initialized get_tp_group init_distributed_environment""",
    "vllm.engine.arg_utils:AsyncEngineArgs": "add_cli_args create_engine_config from_cli_args",
    "vllm.forward_context": "create_forward_context get_forward_context override_forward_context",
    "vllm.forward_context:ForwardContext": "additional_kwargs attn_metadata",
    "vllm.ir": "set_default_torch_wrap",
    "vllm.model_executor.layers.fused_moe.config:FusedMoEConfig": """
        experts_per_token has_bias hidden_dim hidden_dim_unpadded in_dtype intermediate_size
        intermediate_size_per_partition_unpadded moe_parallel_config num_local_experts tp_size""",
    "vllm.model_executor.layers.fused_moe.fused_moe_method_base:FusedMoEMethodBase": """
        apply create_weights get_fused_moe_quant_config is_monolithic mk_can_overlap_shared_experts
        process_weights_after_loading supports_internal_mk topk_indices_dtype""",
    "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts": """
        _ensure_moe_quant_config_init forward_modular layer_name moe_config quant_method
        register_oot weight_loader""",
    "vllm.model_executor.layers.fused_moe.runner.shared_experts": "SharedExperts",
    "vllm.model_executor.layers.fused_moe.runner.shared_experts:SharedExpertsOrder": """
        MK_INTERNAL_OVERLAPPED""",
    "vllm.model_executor.layers.vocab_parallel_embedding": "ParallelLMHead VocabParallelEmbedding",
    "vllm.model_executor.model_loader": "get_model_loader register_model_loader",
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader": "load_model load_weights",
    "vllm.model_executor.model_loader.utils": "initialize_model",
    "vllm.platforms": "current_platform",
    "vllm.utils.argparse_utils": "FlexibleArgumentParser",
    "vllm.utils.torch_utils": "set_default_torch_dtype",
    "vllm.v1.worker.workspace": "init_workspace_manager",
}

refuse_if_lacking(missing_names(EXPERTS))
