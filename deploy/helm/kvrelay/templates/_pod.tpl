{{/*
A user's value, as a quoted string that reaches the process unchanged. Kubernetes expands $(NAME)
in commands and variables, and reads $$ as $. toJson also keeps a large number from becoming 1e+06.
*/}}
{{- define "kvrelay.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) | replace "$" "$$" | toJson }}
{{- end }}

{{/* No version is among these labels, or a new chart alone would reload every model. */}}
{{- define "kvrelay.podMetadata" -}}
{{- $own := include "kvrelay.selector" . | fromYaml }}
{{- $_ := set $own "kvrelay/command" .command }}
{{- if ne .command "control" }}{{ $_ = set $own "kvrelay/member" "true" }}{{ end -}}
labels:
  {{- merge $own (.pool.podLabels | default dict) .root.Values.commonLabels | toYaml | nindent 2 }}
{{- with .pool.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "kvrelay.podSpec" -}}
{{- $values := .root.Values -}}
serviceAccountName: {{ $values.serviceAccount.existing | default (include "kvrelay.name" .root) | quote }}
automountServiceAccountToken: false
{{- /* A Service named kvrelay or vllm would set KVRELAY_PORT or VLLM_PORT, which are options. */}}
enableServiceLinks: false
{{- /* The pause container is then process 1, and reaps the workers of an engine that crashed. */}}
shareProcessNamespace: true
securityContext:
  {{- mergeOverwrite (deepCopy $values.podSecurityContext) (.pool.podSecurityContext | default dict) | toYaml | nindent 2 }}
{{- with $values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key := list "nodeSelector" "affinity" "tolerations" "priorityClassName" "runtimeClassName" "initContainers" }}
{{- if get $.pool $key }}
{{ pick $.pool $key | toYaml }}
{{- end }}
{{- end }}
{{- with .pool.topologySpreadConstraints }}
topologySpreadConstraints:
  {{- $own := dict "matchLabels" (include "kvrelay.selector" $ | fromYaml) }}
  {{- range . }}
  - {{ set (deepCopy .) "labelSelector" (.labelSelector | default $own) | toYaml | indent 4 | trim }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "kvrelay.container" -}}
{{- $values := .root.Values }}
{{- $image := deepCopy $values.image }}
{{- /* The release's digest names another image than the one asked for here. */}}
{{- if or (.pool.image).repository (.pool.image).tag }}{{ $_ := unset $image "digest" }}{{ end }}
{{- $image = mergeOverwrite $image (.pool.image | default dict) }}
{{- $version := printf ":%v" ($image.tag | default .root.Chart.AppVersion) }}
{{- with $image.digest }}{{ $version = printf "@%s" . }}{{ end -}}
name: {{ .command }}
image: {{ print $image.repository $version | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
command: [kvrelay, {{ .command }}]
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  {{- mergeOverwrite (deepCopy $values.securityContext) (.pool.securityContext | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/*
The files in /etc/kvrelay, by name: each one's Secret, its key, and any variable that points to it.
A pod gets only those that its command needs. The folder is mounted whole, since the kubelet never
updates a file that is mounted by itself.
*/}}
{{- define "kvrelay.files" -}}
{{- $values := .root.Values }}
{{- $tokens := dict "clusterToken" "cluster_token" }}
{{- if eq .command "control" }}{{ $_ := set $tokens "adminToken" "admin_token" }}{{ end }}
{{- if eq .command "sidecar" }}{{ $_ := set $tokens "apiKey" "api_key" }}{{ end }}
{{- range $credential, $file := $tokens }}
{{ $file }}:
  secret: {{ include "kvrelay.secretOf" (dict "root" $.root "credential" $credential) | quote }}
  key: {{ (get $values.credentials $credential).key | quote }}
  variable: KVRELAY_{{ upper $file }}_FILE
{{- end }}
{{- if $values.tls.enabled }}
{{- $secret := include "kvrelay.tlsSecret" .root | quote }}
tls.crt: {secret: {{ $secret }}, key: tls.crt, variable: KVRELAY_TLS_CERT}
tls.key: {secret: {{ $secret }}, key: tls.key, variable: KVRELAY_TLS_KEY}
ca.crt: {secret: {{ $secret }}, key: ca.crt, variable: KVRELAY_TLS_CA}
{{- end }}
{{- if eq .command "sidecar" }}
{{- with ($values.credentials.tenants).secret }}
{{- $key := $values.credentials.tenants.key | default "tenants.yaml" }}
tenants.yaml: {secret: {{ quote . }}, key: {{ quote $key }}, variable: KVRELAY_TENANTS_FILE}
{{- end }}
{{- with $values.service.tlsSecret }}
api.crt: {secret: {{ quote . }}, key: tls.crt}
api.key: {secret: {{ quote . }}, key: tls.key}
{{- end }}
{{- end }}
{{- if and (ne .command "control") $values.credentials.hubToken.secret }}
hub_token: {{ merge (dict "variable" "HF_TOKEN_PATH") $values.credentials.hubToken | toJson }}
{{- end }}
{{- if and (eq .command "control") $values.etcd.endpoints }}
{{- if $values.etcd.ca.secret }}
etcd_ca.crt: {{ merge (dict "variable" "KVRELAY_ETCD_CA") $values.etcd.ca | toJson }}
{{- end }}
{{- with $values.etcd.clientCertificateSecret }}
etcd.crt: {secret: {{ quote . }}, key: tls.crt, variable: KVRELAY_ETCD_CERT}
etcd.key: {secret: {{ quote . }}, key: tls.key, variable: KVRELAY_ETCD_KEY}
{{- end }}
{{- if $values.etcd.password.secret }}
etcd_password: {{ merge (dict "variable" "KVRELAY_ETCD_PASSWORD_FILE") $values.etcd.password | toJson }}
{{- end }}
{{- end }}
{{- end }}

{{/* The user's variables win over `.defaults`. */}}
{{- define "kvrelay.env" -}}
{{- /* torch asks for the user's name, and a platform may choose an id that has none. */}}
{{- $env := merge (dict "HOME" "/home/kvrelay" "USER" "kvrelay") .defaults }}
{{- range $name, $file := include "kvrelay.files" . | fromYaml }}
{{- with $file.variable }}{{ $_ := set $env . (printf "/etc/kvrelay/%s" $name) }}{{ end }}
{{- end }}
{{- with .root.Values.tracing.endpoint }}
{{- $_ := set $env "OTEL_EXPORTER_OTLP_ENDPOINT" . }}
{{- $_ = set $env "OTEL_EXPORTER_OTLP_PROTOCOL" $.root.Values.tracing.protocol }}
{{- end }}
{{- range $name, $value := .pool.env }}{{ $_ := set $env $name $value }}{{ end -}}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- range $name, $value := $env }}
- name: {{ quote $name }}
  {{- if kindIs "map" $value }}
  valueFrom: {{ toJson $value.valueFrom }}
  {{- else }}
  value: {{ include "kvrelay.text" $value }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "kvrelay.volumeMounts" -}}
- {name: credentials, mountPath: /etc/kvrelay, readOnly: true}
- {name: home, mountPath: /home/kvrelay}
- {name: tmp, mountPath: /tmp}
{{- with .pool.volumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "kvrelay.volumes" -}}
- name: credentials
  projected:
    defaultMode: 288 {{- /* 0440, which YAML's versions read differently. */}}
    sources:
      {{- range $name, $file := include "kvrelay.files" . | fromYaml }}
      - secret:
          name: {{ quote $file.secret }}
          items: [{key: {{ quote $file.key }}, path: {{ $name }}}]
      {{- end }}
- {name: home, emptyDir: {}}
- {name: tmp, emptyDir: {}}
{{- with .pool.volumes }}
{{ toYaml . }}
{{- end }}
{{- end }}
