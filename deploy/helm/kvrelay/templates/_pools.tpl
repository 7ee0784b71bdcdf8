{{/* The pools in use, by name: each one's values over the shared ones, and what follows from them. */}}
{{- define "kvrelay.pools" -}}
{{- $pools := dict }}
{{- range $name := list "prefill" "decode" (ternary "ffn" "" .Values.ffn.enabled) | compact }}
{{- $own := get $.Values $name }}
{{- $pool := deepCopy $.Values.pools }}
{{- range $key, $value := $own }}{{ $_ := set $pool $key $value }}{{ end }}
{{- $env := deepCopy ($.Values.pools.env | default dict) }}
{{- range $key, $value := $own.env }}{{ $_ := set $env $key $value }}{{ end }}
{{- $_ := set $pool "env" $env }}
{{- $isFfn := eq $name "ffn" }}
{{- $ranks := mul $pool.tensorParallel $pool.pipelineParallel ($pool.dataParallel | default 1) }}
{{- $_ = set $pool "ranks" (ternary 1 $ranks $isFfn) }}
{{- $_ = set $pool "command" (ternary "ffn" "sidecar" $isFfn) }}
{{- $_ = set $pool "workload" (include "kvrelay.workload" (dict "root" $ "component" $name)) }}
{{- $https := $.Values.service.tlsSecret }}
{{- range concat $.Values.vllmArgs $pool.vllmArgs }}
{{- if eq (include "kvrelay.vllmOption" .) "--ssl-certfile" }}{{ $https = true }}{{ end }}
{{- end }}
{{- $_ = set $pool "scheme" (ternary "https" "http" (and (not $isFfn) (not (empty $https)))) }}
{{- $_ = set $pools $name $pool }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{/* The option that one word of vLLM's arguments names, however vLLM allows it to be written. */}}
{{- define "kvrelay.vllmOption" -}}
{{ toString . | splitList "=" | first | replace "_" "-" | splitList "." | first }}
{{- end }}

{{/* http or https. checks.yaml refuses pools of sidecars that differ in it. */}}
{{- define "kvrelay.apiScheme" -}}
{{ (include "kvrelay.pools" . | fromJson).decode.scheme }}
{{- end }}

{{/* Not empty if clients come through a gateway of the Gateway API. */}}
{{- define "kvrelay.hasGateway" -}}
{{ if or (.Values.httpRoute).enabled (.Values.inferencePool).enabled }}true{{ end }}
{{- end }}

{{/* The options that the chart gives a pool's command. */}}
{{- define "kvrelay.poolOptions" -}}
{{- $values := .root.Values }}
{{- $any := include "kvrelay.anyHost" .root -}}
- --id=$(POD_NAME)
- --control={{ include "kvrelay.controlPlanes" .root }}
{{- if $values.tls.enabled }}
- --advertise=$(POD_NAME).{{ include "kvrelay.memberDomain" .root }}
{{- else }}
{{- /* No certificate has to name it, and DNS caches keep a replaced pod's old address a while. */}}
- --advertise=$(POD_IP)
{{- end }}
- --drain-timeout={{ int .pool.drainTimeout }}
- --log-format={{ $values.logFormat }}
{{- if eq .component "ffn" }}
- --listen={{ $any }}:7080
- --http={{ $any }}:8000
{{- else }}
- --role={{ .component }}
- --listen={{ $any }}:8000
- --peer-listen={{ $any }}:8001
- --kv-listen={{ $any }}:8100
- --ranks={{ int .pool.ranks }}
- --transport={{ $values.transport }}
{{- if .pool.idleTimeout }}
- --idle-timeout={{ int .pool.idleTimeout }}
{{- else if include "kvrelay.hasGateway" .root }}
- --idle-timeout=650
{{- end }}
{{- if $values.insecure }}
- --insecure
{{- end }}
{{- if $values.ffn.enabled }}
- --remote-experts
{{- end }}
{{- end }}
{{- end }}

{{/* The user's words come last, so that they win over the CPU's defaults. */}}
{{- define "kvrelay.vllmArgs" -}}
{{- $values := .root.Values }}
{{- $cpu := eq $values.accelerator "cpu" -}}
- --tensor-parallel-size={{ int .pool.tensorParallel }}
- --pipeline-parallel-size={{ int .pool.pipelineParallel }}
{{- if ne .component "ffn" }}
- --data-parallel-size={{ int .pool.dataParallel }}
{{- if or $cpu $values.ffn.enabled }}
- --enforce-eager
{{- end }}
{{- if $values.service.tlsSecret }}
- --ssl-certfile=/etc/kvrelay/api.crt
- --ssl-keyfile=/etc/kvrelay/api.key
{{- end }}
{{- end }}
{{- if $cpu }}
- --dtype=float32
- --max-num-batched-tokens=512
{{- end }}
{{- range concat $values.vllmArgs .pool.vllmArgs }}
- {{ include "kvrelay.text" . }}
{{- end }}
{{- end }}

{{- define "kvrelay.poolEnv" -}}
HF_HOME: /var/cache/models
VLLM_NO_USAGE_STATS: "1"
{{- if eq .Values.accelerator "cpu" }}
VLLM_TARGET_DEVICE: cpu
VLLM_CPU_KVCACHE_SPACE: "1"
VLLM_CPU_OMP_THREADS_BIND: nobind
OMP_NUM_THREADS: "1"
VLLM_HOST_IP: 127.0.0.1
GLOO_SOCKET_IFNAME: lo
{{- end }}
{{- end }}

{{- define "kvrelay.poolResources" -}}
{{- $resources := deepCopy (.pool.resources | default dict) }}
{{- $limits := $resources.limits | default dict }}
{{- if and (eq .root.Values.accelerator "gpu") (not (hasKey $limits .pool.gpuResource)) }}
{{- $_ := set $resources "limits" (set $limits .pool.gpuResource (int .pool.ranks)) }}
{{- end }}
{{- toYaml $resources }}
{{- end }}
