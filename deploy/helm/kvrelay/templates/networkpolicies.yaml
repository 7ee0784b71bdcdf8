{{/* A rule with no peers would admit everyone, so none is written. */}}
{{- define "kvrelay.admit" }}
{{- if .from }}
- from:
    {{- toYaml .from | nindent 4 }}
  ports:
    {{- range .ports }}
    - {protocol: TCP, port: {{ . }}}
    {{- else }}
    - {protocol: TCP}
    {{- end }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $release := include "kvrelay.selector" (dict "root" .) | fromYaml }}
{{- $sidecar := include "kvrelay.running" (dict "root" . "command" "sidecar") | fromYaml }}
{{- $everyone := prepend $policy.otherMembers (dict "podSelector" (dict "matchLabels" $release)) }}
{{- $engines := prepend $policy.otherMembers (dict "podSelector" (dict "matchLabels" $sidecar)) }}
{{- range $component, $pool := set (include "kvrelay.pools" . | fromJson) "control" dict }}
{{- $this := dict "root" $ "component" $component "suffix" $component }}
{{- $rules := list }}
{{- if eq $component "control" }}
{{- $rules = append $rules (dict "from" (concat $everyone $policy.operators) "ports" (list 7070)) }}
{{- $rules = append $rules (dict "from" (concat $policy.operators $policy.monitoring) "ports" (list 7071)) }}
{{- else if eq $component "ffn" }}
{{- $rules = append $rules (dict "from" $engines "ports" (list 7080)) }}
{{- $rules = append $rules (dict "from" $policy.monitoring "ports" (list 8000)) }}
{{- else }}
{{- $ports := list 8001 }}
{{- range until (int $pool.ranks) }}{{ $ports = append $ports (add 8100 .) }}{{ end }}
{{- /* UCX picks its own ports. */}}
{{- if eq $.Values.transport "nixl" }}{{ $ports = list }}{{ end }}
{{- $rules = append $rules (dict "from" $engines "ports" $ports) }}
{{- $clients := concat $policy.clients ($policy.gateways | default list) }}
{{- $rules = append $rules (dict "from" (concat $clients $policy.monitoring) "ports" (list 8000)) }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrelay.metadata" $this | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvrelay.selector" $this | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.restrictEgress }}, Egress{{ end }}]
  ingress:
    {{- range $rules }}
    {{- with include "kvrelay.admit" . | trim }}{{ nindent 4 . }}{{ end }}
    {{- end }}
  {{- if $policy.restrictEgress }}
  egress:
    - to:
        {{- toYaml $everyone | nindent 8 }}
    {{- /* To any address, since a node's own DNS cache has no labels. */}}
    - ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
    {{- if and (eq $component "control") $.Values.etcd.endpoints }}
    - ports:
        {{- $ports := list }}
        {{- range $.Values.etcd.endpoints }}{{ $ports = append $ports (splitList ":" . | last) }}{{ end }}
        {{- range uniq $ports }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
    {{- end }}
    {{- with $policy.egress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
