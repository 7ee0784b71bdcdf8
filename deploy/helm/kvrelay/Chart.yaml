apiVersion: v2
name: kvrelay
description: Disaggregated prefill/decode serving for stock vLLM
type: application
version: 0.1.0
appVersion: 0.1.0
# For the preStop hook's sleep action.
kubeVersion: ">=1.30.0-0"
keywords: [vllm, llm, inference]
