apiVersion: v1
kind: Service
metadata:
  {{- include "kvrelay.metadata" (dict "root" .) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "kvrelay.running" (dict "root" . "command" "sidecar") | nindent 4 }}
  ports:
    - name: http
      port: {{ int .Values.service.port }}
      targetPort: http
      appProtocol: {{ include "kvrelay.apiScheme" . }}
{{- /*
These two only give each pod its name. A pod needs that before it is ready, to join the cluster,
and after, while it drains.
*/}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvrelay.metadata" (dict "root" . "suffix" "control" "component" "control") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "kvrelay.selector" (dict "root" . "component" "control") | nindent 4 }}
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
    - {name: page, port: 7071, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvrelay.metadata" (dict "root" . "suffix" "members") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "kvrelay.selector" (dict "root" .) | nindent 4 }}
    kvrelay/member: "true"
  ports:
    - {name: http, port: 8000, targetPort: http}
