{{- $name := include "kvrelay.name" . }}
{{- $pooled := (.Values.inferencePool).enabled }}
{{- if $pooled }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "kvrelay.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "kvrelay.running" (dict "root" . "command" "sidecar") | nindent 6 }}
  targetPorts: [{number: 8000}]
  {{- with .Values.inferencePool.endpointPickerRef }}
  {{- /* Any sidecar serves the whole release, so a request needs no picker. */}}
  endpointPickerRef:
    {{- merge (deepCopy .) (dict "failureMode" "FailOpen") | toYaml | nindent 4 }}
  {{- end }}
{{- end }}
{{- if (.Values.httpRoute).enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "kvrelay.metadata" (dict "root" .) | nindent 2 }}
spec:
  parentRefs:
    {{- toYaml .Values.httpRoute.parentRefs | nindent 4 }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - matches:
        {{- range .Values.httpRoute.paths | default (list "/v1") }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      backendRefs:
        {{- if $pooled }}
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ quote $name }}}
        {{- else }}
        - {name: {{ quote $name }}, port: {{ int .Values.service.port }}}
        {{- end }}
      {{- /* Zero means none. A gateway's own default would cut a long answer short. */}}
      timeouts: {request: 0s}
{{- end }}
