{{/* At most 40 characters, since a StatefulSet's name may have 52. */}}
{{- define "kvrelay.name" -}}
{{- $name := .Release.Name }}
{{- if not (contains "kvrelay" $name) }}{{ $name = printf "%s-kvrelay" $name }}{{ end }}
{{- $name = .Values.fullnameOverride | default $name }}
{{- if gt (len $name) 40 }}
{{- $name = printf "%s-%s" (trunc 33 $name | trimSuffix "-") (sha256sum $name | trunc 6) }}
{{- end }}
{{- $name }}
{{- end }}

{{/*
A pool's StatefulSet. An FFN worker of another shape cannot join the pool, so a rolling update to
it would wait for ever. With the shape in the name, the whole pool is replaced.
*/}}
{{- define "kvrelay.workload" -}}
{{- include "kvrelay.name" .root }}-{{ .component }}
{{- if eq .component "ffn" }}
{{- printf "-%dx%d" (int .root.Values.ffn.pipelineParallel) (int .root.Values.ffn.tensorParallel) }}
{{- end }}
{{- end }}

{{- define "kvrelay.controlDomain" -}}
{{ include "kvrelay.name" . }}-control.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "kvrelay.memberDomain" -}}
{{ include "kvrelay.name" . }}-members.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{/* Wildcards, so that one certificate lasts through scaling. localhost is for port-forward. */}}
{{- define "kvrelay.certificateNames" -}}
- "*.{{ include "kvrelay.controlDomain" . }}"
- "*.{{ include "kvrelay.memberDomain" . }}"
- localhost
{{- end }}

{{- define "kvrelay.controlPlanes" -}}
{{- range $ordinal := until (int .Values.control.replicas) }}
{{- if $ordinal }},{{ end }}
{{- include "kvrelay.name" $ }}-control-{{ $ordinal }}.{{ include "kvrelay.controlDomain" $ }}:7070
{{- end }}
{{- end }}

{{- define "kvrelay.etcdUrl" -}}
{{- $prefix := printf "%s.%s" .Release.Namespace (include "kvrelay.name" .) -}}
etcd://{{ join "," .Values.etcd.endpoints }}/{{ .Values.etcd.prefix | default $prefix }}
{{- end }}

{{- define "kvrelay.anyHost" -}}
{{ ternary "[::]" "0.0.0.0" .Values.ipv6 }}
{{- end }}

{{- define "kvrelay.tlsSecret" -}}
{{ .Values.tls.secret | default (printf "%s-tls" (include "kvrelay.name" .)) }}
{{- end }}

{{/* The Secret that holds `.credential`. */}}
{{- define "kvrelay.secretOf" -}}
{{ (get .root.Values.credentials .credential).secret | default (include "kvrelay.name" .root) }}
{{- end }}

{{/* The release's pods, or those of `.component`. */}}
{{- define "kvrelay.selector" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ quote .root.Release.Name }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{/* The pods that run `kvrelay .command`. */}}
{{- define "kvrelay.running" -}}
{{ include "kvrelay.selector" (dict "root" .root) }}
kvrelay/command: {{ .command }}
{{- end }}

{{/* `.name` defaults to the release's, with `.suffix` if there is one. */}}
{{- define "kvrelay.metadata" -}}
{{- $name := list (include "kvrelay.name" .root) .suffix | compact | join "-" }}
{{- $own := include "kvrelay.selector" . | fromYaml }}
{{- $_ := set $own "app.kubernetes.io/version" .root.Chart.AppVersion }}
{{- $_ = set $own "app.kubernetes.io/managed-by" .root.Release.Service }}
{{- $_ = set $own "helm.sh/chart" (printf "kvrelay-%s" .root.Chart.Version | replace "+" "_") -}}
name: {{ .name | default $name | quote }}
namespace: {{ quote .root.Release.Namespace }}
labels:
  {{- merge $own (.labels | default dict) .root.Values.commonLabels | toYaml | nindent 2 }}
{{- end }}
