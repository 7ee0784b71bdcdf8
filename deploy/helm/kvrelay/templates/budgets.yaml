{{- $budgeted := include "kvrelay.pools" . | fromJson }}
{{- if gt (int .Values.control.replicas) 1 }}{{ $_ := set $budgeted "control" .Values.control }}{{ end }}
{{- range $component, $pool := $budgeted }}
{{- $this := dict "root" $ "component" $component "suffix" $component }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvrelay.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $pool.maxUnavailable }}
  {{- /* A pod that cannot load its model must not hold up a node's drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kvrelay.selector" $this | nindent 6 }}
{{- end }}
