{{- $name := include "kvrelay.name" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $data := dict }}
{{- range omit .Values.credentials "hubToken" "tenants" }}
{{- if not .secret }}
{{- $_ := set $data .key (get $kept .key | default (randAlphaNum 43 | b64enc)) }}
{{- end }}
{{- end }}
{{- if $data }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvrelay.metadata" (dict "root" .) | nindent 2 }}
type: Opaque
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
{{- $names := include "kvrelay.certificateNames" . | fromYamlArray }}
{{- if and .Values.tls.enabled .Values.tls.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "kvrelay.metadata" (dict "root" .) | nindent 2 }}
spec:
  secretName: {{ include "kvrelay.tlsSecret" . }}
  commonName: {{ $name }}
  dnsNames:
    {{- toYaml $names | nindent 4 }}
  usages: [digital signature, key encipherment, server auth, client auth]
  issuerRef:
    {{- toYaml .Values.tls.issuerRef | nindent 4 }}
{{- else if and .Values.tls.enabled (not .Values.tls.secret) }}
{{- $files := (lookup "v1" "Secret" .Release.Namespace (include "kvrelay.tlsSecret" .)).data }}
{{- if not $files }}
{{- $authority := genCA (printf "%s authority" $name) 3650 }}
{{- $member := genSignedCert $name nil $names 3650 $authority }}
{{- $files = dict "tls.crt" (b64enc $member.Cert) "tls.key" (b64enc $member.Key) "ca.crt" (b64enc $authority.Cert) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvrelay.metadata" (dict "root" . "suffix" "tls") | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- toYaml $files | nindent 2 }}
{{- end }}
