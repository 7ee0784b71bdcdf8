{{- $control := .Values.control }}
{{- $name := printf "%s-control" (include "kvrelay.name" .) }}
{{- $this := dict "root" . "component" "control" "command" "control" "pool" $control "name" $name }}
{{- $sqlite := eq $control.store "sqlite" }}
{{- $scheme := ternary "HTTPS" "HTTP" .Values.tls.enabled }}
{{- /* For admin commands under `kubectl exec`. */}}
{{- $env := dict "KVRELAY_CONTROL" (include "kvrelay.controlPlanes" .) }}
{{- if and .Values.etcd.endpoints .Values.etcd.user }}
{{- $_ := set $env "KVRELAY_ETCD_USER" .Values.etcd.user }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "kvrelay.metadata" $this | nindent 2 }}
spec:
  replicas: {{ int $control.replicas }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  {{- /* Members need this long, with DNS caches, to find a new pod before the next one goes. */}}
  minReadySeconds: 60
  selector:
    matchLabels:
      {{- include "kvrelay.selector" $this | nindent 6 }}
  template:
    metadata:
      {{- include "kvrelay.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "kvrelay.podSpec" $this | nindent 6 }}
      terminationGracePeriodSeconds: 30
      containers:
        - {{ include "kvrelay.container" $this | indent 10 | trim }}
          args:
            - --listen={{ include "kvrelay.anyHost" . }}:7070
            - --http={{ include "kvrelay.anyHost" . }}:7071
            - --advertise=$(POD_NAME).{{ include "kvrelay.controlDomain" . }}
            - --log-format={{ .Values.logFormat }}
            {{- if $sqlite }}
            - --store=sqlite:////var/lib/kvrelay/control.db
            {{- else }}
            - {{ printf "--store=%s" (include "kvrelay.etcdUrl" .) | include "kvrelay.text" }}
            {{- end }}
            {{- range $field, $value := $control.policy }}
            {{- if kindIs "bool" $value }}
            - --{{ ternary "" "no-" $value }}{{ replace "_" "-" $field }}
            {{- else if kindIs "string" $value }}
            - {{ printf "--%s=%s" (replace "_" "-" $field) $value | include "kvrelay.text" }}
            {{- else }}
            - --{{ replace "_" "-" $field }}={{ toJson $value }}
            {{- end }}
            {{- end }}
          env:
            {{- include "kvrelay.env" (set $this "defaults" $env) | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: http, containerPort: 7071}
          startupProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          {{- /* Not /leader: a standby would never be ready, and a rolling update waits for that. */}}
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            {{- toYaml $control.resources | nindent 12 }}
          volumeMounts:
            {{- include "kvrelay.volumeMounts" $this | nindent 12 }}
            {{- if $sqlite }}
            - {name: store, mountPath: /var/lib/kvrelay}
            {{- end }}
      volumes:
        {{- include "kvrelay.volumes" $this | nindent 8 }}
        {{- if and $sqlite $control.persistence.enabled }}
        - name: store
          persistentVolumeClaim:
            claimName: {{ $control.persistence.existingClaim | default $name | quote }}
        {{- else if $sqlite }}
        - {name: store, emptyDir: {}}
        {{- end }}
{{- if and $sqlite $control.persistence.enabled (not $control.persistence.existingClaim) }}
{{- /* Not a claim template: those cannot change, so a release could never move to etcd. */}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "kvrelay.metadata" $this | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $control.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote $control.persistence.size }}
{{- end }}
