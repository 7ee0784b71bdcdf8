{{- /* What values.schema.json cannot say, or cannot say clearly. All problems are given at once. */}}
{{- $v := .Values }}
{{- $problems := list }}
{{- $pools := include "kvrelay.pools" . | fromJson }}

{{- if not (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?$" (include "kvrelay.name" .)) }}
{{- $problems = append $problems (printf "%q cannot name a Service, which starts with a letter and has no dots: set fullnameOverride" (include "kvrelay.name" .)) }}
{{- end }}

{{- if and (eq $v.control.store "sqlite") (gt (int $v.control.replicas) 1) }}
{{- $problems = append $problems (printf "control.replicas is %d, but SQLite serves exactly one control plane: set control.store=etcd and etcd.endpoints, or control.replicas=1" (int $v.control.replicas)) }}
{{- end }}
{{- if and (eq $v.control.store "etcd") (not $v.etcd.endpoints) }}
{{- $problems = append $problems "control.store=etcd needs etcd.endpoints: the chart runs no etcd of its own" }}
{{- end }}
{{- if ne (empty $v.etcd.user) (empty $v.etcd.password.secret) }}
{{- $problems = append $problems "etcd.user and etcd.password.secret go together: set both or neither" }}
{{- end }}
{{- if and $v.etcd.clientCertificateSecret (not $v.etcd.ca.secret) }}
{{- $problems = append $problems "etcd.clientCertificateSecret needs etcd.ca.secret, which turns TLS on" }}
{{- end }}

{{- if and $v.tls.secret $v.tls.issuerRef }}
{{- $problems = append $problems "tls.secret and tls.issuerRef are two sources of one certificate: choose one" }}
{{- end }}
{{- if and (or $v.tls.secret $v.tls.issuerRef) (not $v.tls.enabled) }}
{{- $problems = append $problems "tls.secret and tls.issuerRef do nothing without tls.enabled=true" }}
{{- end }}
{{- range $other := list "adminToken" "apiKey" }}
{{- if deepEqual $v.credentials.clusterToken (get $v.credentials $other) }}
{{- $problems = append $problems (printf "credentials.%s must differ from credentials.clusterToken" $other) }}
{{- end }}
{{- end }}
{{- if and (eq $v.transport "nixl") (not $v.insecure) }}
{{- $problems = append $problems "transport=nixl needs insecure=true: NIXL's own ports ask for no credential, and open the whole KV cache" }}
{{- end }}
{{- if and $v.modelCache.volume $v.modelCache.perPodSize }}
{{- $problems = append $problems "modelCache.volume and modelCache.perPodSize are two places for one cache: choose one" }}
{{- end }}
{{- if and $v.podMonitor.enabled $v.networkPolicy.enabled (not $v.networkPolicy.monitoring) }}
{{- $problems = append $problems "the network policies would keep Prometheus out: name it in networkPolicy.monitoring" }}
{{- end }}
{{- if ne $pools.prefill.scheme $pools.decode.scheme }}
{{- $problems = append $problems "prefill and decode are behind one Service, so give --ssl-certfile to both or neither, or set service.tlsSecret" }}
{{- end }}

{{- if and ($v.httpRoute).enabled (not $v.httpRoute.parentRefs) }}
{{- $problems = append $problems "httpRoute.parentRefs must name a Gateway" }}
{{- end }}
{{- if and (include "kvrelay.hasGateway" .) $v.networkPolicy.enabled (not $v.networkPolicy.gateways) }}
{{- $problems = append $problems "the network policies would keep the gateway out: name its proxies in networkPolicy.gateways" }}
{{- end }}

{{- range $component, $pool := set (deepCopy $pools) "control" $v.control }}
{{- range $name, $_ := $pool.env }}
{{- if regexMatch "^(KVRELAY_.*|POD_NAME|POD_IP)$" $name }}
{{- $problems = append $problems (printf "env cannot set %s, which is the chart's: use the chart's values, or sidecarArgs" $name) }}
{{- end }}
{{- end }}
{{- end }}

{{- $ownOptions := list "--" "--id" "--role" "--control" "--listen" "--peer-listen" "--kv-listen" "--advertise" "--kv-advertise" "--ranks" "--transport" "--insecure" "--remote-experts" "--drain-timeout" "--idle-timeout" "--log-format" "--engine-url" }}
{{- range $component, $pool := $pools }}
{{- range $pool.sidecarArgs }}
{{- $option := toString . | splitList "=" | first }}
{{- if has $option $ownOptions }}
{{- $problems = append $problems (printf "sidecarArgs cannot have %s: the chart's ports, probes and policies depend on its own" $option) }}
{{- end }}
{{- end }}
{{- range concat $v.vllmArgs $pool.vllmArgs }}
{{- $option := include "kvrelay.vllmOption" . }}
{{- if regexMatch "^(-(tp|pp|dp)|--(tensor|pipeline|data)-parallel-size)$" $option }}
{{- $problems = append $problems (printf "vllmArgs cannot have %s: set the pool's tensorParallel, pipelineParallel or dataParallel, which its GPUs and ports follow" $option) }}
{{- else if has $option (list "--host" "--port" "--uds") }}
{{- $problems = append $problems (printf "vllmArgs cannot have %s, which the sidecar sets" $option) }}
{{- else if eq $option "--api-key" }}
{{- $problems = append $problems "vllmArgs cannot have --api-key, which anyone who reads pods would see: use credentials.apiKey" }}
{{- else if and $v.service.tlsSecret (has $option (list "--ssl-certfile" "--ssl-keyfile")) }}
{{- $problems = append $problems (printf "vllmArgs cannot have %s beside service.tlsSecret, which sets it" $option) }}
{{- else if regexMatch `^--[-a-z]+\s` $option }}
{{- $problems = append $problems (printf "vllmArgs takes one word per item, since no shell splits them: write %q with = or as two items" .) }}
{{- end }}
{{- end }}
{{- $words := concat $v.vllmArgs $pool.vllmArgs | join " " | replace "_" "-" }}
{{- if and (eq $pool.scheme "https") (regexMatch `(^| )--ssl-cert-reqs[= ]2( |$)` $words) }}
{{- $problems = append $problems "vllmArgs cannot have --ssl-cert-reqs 2: the kubelet's probes show no certificate" }}
{{- end }}
{{- if and $pool.hostNetwork $v.networkPolicy.enabled (not $v.networkPolicy.otherMembers) }}
{{- $problems = append $problems "no label selects a pod with hostNetwork: put the nodes' addresses in networkPolicy.otherMembers" }}
{{- end }}

{{- $scaling := $pool.autoscaling }}
{{- if $scaling.enabled }}
{{- if not $v.keda.prometheus }}
{{- $problems = append $problems "autoscaling needs keda.prometheus, the URL that KEDA queries" }}
{{- end }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- $problems = append $problems (printf "%s.autoscaling.minReplicas is above its maxReplicas" $component) }}
{{- end }}
{{- if and $v.control.policy.rebalance (ne $component "ffn") }}
{{- $problems = append $problems "autoscaling and control.policy.rebalance would both answer the same demand: choose one" }}
{{- end }}
{{- end }}
{{- if eq $component "ffn" }}
{{- $shards := mul $pool.tensorParallel $pool.pipelineParallel }}
{{- if lt (ternary $scaling.minReplicas $pool.replicas $scaling.enabled | int64) $shards }}
{{- $problems = append $problems (printf "the FFN pool has %d shards, and no engine serves until each has a worker: raise ffn.%s" $shards (ternary "autoscaling.minReplicas" "replicas" $scaling.enabled)) }}
{{- end }}
{{- end }}
{{- end }}

{{- if $problems }}
{{- fail (printf "\n- %s" (uniq $problems | join "\n- ")) }}
{{- end }}
