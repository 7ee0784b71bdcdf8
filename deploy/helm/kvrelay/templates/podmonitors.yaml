{{- if .Values.podMonitor.enabled }}
{{- range $command := list "control" "sidecar" (ternary "ffn" "" .Values.ffn.enabled) | compact }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "kvrelay.metadata" (dict "root" $ "suffix" $command "labels" $.Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kvrelay.running" (dict "root" $ "command" $command) | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ $.Values.podMonitor.interval }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: kvrelay-{{ $command }}}
        - {action: replace, targetLabel: release, replacement: {{ quote $.Release.Name }}}
      {{- if and (eq $command "sidecar") (eq (include "kvrelay.apiScheme" $) "https") }}
      scheme: https
      tlsConfig:
        {{- $.Values.podMonitor.sidecarTlsConfig | default (dict "insecureSkipVerify" true) | toYaml | nindent 8 }}
      {{- end }}
      {{- if eq $command "control" }}
      authorization:
        credentials:
          name: {{ include "kvrelay.secretOf" (dict "root" $ "credential" "adminToken") | quote }}
          key: {{ quote $.Values.credentials.adminToken.key }}
      {{- if $.Values.tls.enabled }}
      scheme: https
      tlsConfig:
        {{- /* Prometheus dials each pod's address, and all replicas have the same certificate. */}}
        serverName: {{ include "kvrelay.name" $ }}-control-0.{{ include "kvrelay.controlDomain" $ }}
        ca:
          secret: {name: {{ include "kvrelay.tlsSecret" $ | quote }}, key: ca.crt}
      {{- end }}
      {{- end }}
{{- end }}
{{- end }}
