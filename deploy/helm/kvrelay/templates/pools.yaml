{{- range $component, $pool := include "kvrelay.pools" . | fromJson }}
{{- $this := dict "root" $ "component" $component "command" $pool.command "pool" $pool "name" $pool.workload }}
{{- $isSidecar := eq $pool.command "sidecar" }}
{{- $delay := ternary (int $pool.endpointDelay) 0 $isSidecar }}
{{- $cache := $.Values.modelCache }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "kvrelay.metadata" $this | nindent 2 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ int $pool.replicas }}
  {{- else }}
  {{- /* An upgrade that only dropped this field would cut a running pool to one pod. */}}
  {{- with lookup "apps/v1" "StatefulSet" $.Release.Namespace $pool.workload }}
  replicas: {{ .spec.replicas }}
  {{- end }}
  {{- end }}
  serviceName: {{ include "kvrelay.name" $ }}-members
  {{- /* Models load side by side, and a new pod's /health waits for the others. */}}
  podManagementPolicy: Parallel
  updateStrategy:
    {{- toYaml $pool.updateStrategy | nindent 4 }}
  selector:
    matchLabels:
      {{- include "kvrelay.selector" $this | nindent 6 }}
  template:
    metadata:
      {{- include "kvrelay.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "kvrelay.podSpec" $this | nindent 6 }}
      {{- if $pool.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- /* The preStop hook counts against it, and the engine has to stop after the drain. */}}
      terminationGracePeriodSeconds: {{ add $delay $pool.drainTimeout 20 }}
      containers:
        - {{ include "kvrelay.container" $this | indent 10 | trim }}
          args:
            {{- include "kvrelay.poolOptions" $this | nindent 12 }}
            {{- if $isSidecar }}
            {{- range $pool.sidecarArgs }}
            - {{ include "kvrelay.text" . }}
            {{- end }}
            - "--"
            - vllm
            - serve
            {{- else }}
            - "--"
            {{- end }}
            - {{ include "kvrelay.text" $.Values.model }}
            {{- include "kvrelay.vllmArgs" $this | nindent 12 }}
          env:
            {{- $_ := set $this "defaults" (include "kvrelay.poolEnv" $ | fromYaml) }}
            {{- include "kvrelay.env" $this | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
            {{- if $isSidecar }}
            - {name: peer, containerPort: 8001}
            {{- range $rank := until (int $pool.ranks) }}
            - {name: kv-{{ $rank }}, containerPort: {{ add 8100 $rank }}}
            {{- end }}
            {{- else }}
            - {name: calls, containerPort: 7080}
            {{- end }}
          {{- /*
          These paths answer whenever the process does. /health and /ready also depend on the
          model's load, other pods and operators' drains, none of which a restart would cure. A
          sidecar's /metrics waits for its engine.
          */}}
          {{- $live := ternary "/live" "/metrics" $isSidecar }}
          {{- $ready := ternary $pool.readinessPath "/health" $isSidecar }}
          startupProbe:
            httpGet: {path: {{ $live }}, port: http, scheme: {{ upper $pool.scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: {{ $live }}, port: http, scheme: {{ upper $pool.scheme }}}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: {{ $ready }}, port: http, scheme: {{ upper $pool.scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- if $delay }}
          {{- /* An idle sidecar exits at once on SIGTERM, while proxies still send it clients. */}}
          lifecycle:
            preStop:
              sleep: {seconds: {{ $delay }}}
          {{- end }}
          resources:
            {{- include "kvrelay.poolResources" $this | nindent 12 }}
          volumeMounts:
            {{- include "kvrelay.volumeMounts" $this | nindent 12 }}
            - {name: shm, mountPath: /dev/shm}
            - {name: models, mountPath: /var/cache/models}
      volumes:
        {{- include "kvrelay.volumes" $this | nindent 8 }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote $pool.shmSize }}}
        {{- if not $cache.perPodSize }}
        - name: models
          {{- $cache.volume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- end }}
  {{- if $cache.perPodSize }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $cache.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote $cache.perPodSize }}
  {{- end }}
{{- end }}
