{{- range $component, $pool := include "kvrelay.pools" . | fromJson }}
{{- if $pool.autoscaling.enabled }}
{{- $namespace := $.Release.Namespace }}
{{- /* Only the leader reports it. `max`, since two series overlap after a change of leader. */}}
{{- $query := printf `max(kvrelay_recommended_instances{namespace=%q, pod=~"%s-control-[0-9]+", role=%q})` $namespace (include "kvrelay.name" $) $component }}
{{- /* Each data-parallel rank of a pod is an instance. */}}
{{- $threshold := $pool.dataParallel }}
{{- if eq $component "ffn" }}
{{- $query = printf `sum(rate(kvrelay_ffn_compute_seconds_total{namespace=%q, pod=~"%s-[0-9]+"}[2m]))` $namespace $pool.workload }}
{{- $threshold = 0.7 }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "kvrelay.metadata" (dict "root" $ "component" $component "name" $pool.workload) | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: StatefulSet
    name: {{ $pool.workload }}
  minReplicaCount: {{ int $pool.autoscaling.minReplicas }}
  maxReplicaCount: {{ int $pool.autoscaling.maxReplicas }}
  {{- with $.Values.keda.behavior }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.keda.prometheus }}
        query: {{ $pool.autoscaling.query | default $query | toJson }}
        threshold: {{ $pool.autoscaling.threshold | default $threshold | toJson | quote }}
        {{- /* With no leader there is no series. That has to hold the pool, and not read as 0. */}}
        ignoreNullValues: "false"
        {{- with $.Values.keda.authModes }}
        authModes: {{ quote . }}
        {{- end }}
      {{- with $.Values.keda.authenticationRef }}
      authenticationRef:
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
{{- end }}
