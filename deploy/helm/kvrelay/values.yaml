# docs/kubernetes.md explains the choices. Times are in seconds.

# Built from deploy/Dockerfile, at the same commit as this chart. No image is published.
image:
  repository: kvrelay
  tag: "" # Default: the chart's appVersion.
  digest: "" # Wins over the tag.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A name on the model hub, or a folder on a mounted volume.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# For every engine and FFN worker, one word per item.
vllmArgs: []
# gpu, for an image built with FLAVOR=gpu. Or cpu, to try the chart with the default image.
accelerator: gpu
# tcp or nixl.
transport: tcp
# nixl needs this: its own ports ask for no credential, and open the whole KV cache.
insecure: false

# Where downloads are kept. By default they last as long as the pod.
modelCache:
  # Any volume source, such as `persistentVolumeClaim: {claimName: models}` or a hostPath.
  volume: {}
  # Or a claim of this size for each pod. Kubernetes cannot change it after the install.
  perPodSize: ""
  storageClass: ""

# Each is a key of a Secret of yours. Without a `secret`, the first three are generated at the
# install and kept across upgrades. Name Secrets if you deploy through `helm template`, as Argo CD
# does: it cannot see the cluster, so it would generate new ones each time.
credentials:
  clusterToken: {secret: "", key: cluster_token}
  adminToken: {secret: "", key: admin_token}
  apiKey: {secret: "", key: api_key}
  hubToken: {secret: "", key: token} # For gated models.
  tenants: {secret: "", key: tenants.yaml} # Tenants and their keys, accepted beside apiKey.

# Mutual TLS between members. With neither `secret` nor `issuerRef`, a certificate for ten years is
# generated and kept, as the tokens are.
tls:
  enabled: false
  secret: "" # Has tls.crt, tls.key and ca.crt.
  issuerRef: {} # A cert-manager issuer that fills in ca.crt, such as `{name: ca, kind: Issuer}`.

control:
  replicas: 1 # More need `store: etcd`.
  store: sqlite
  # For SQLite. The claim outlasts `helm uninstall`.
  persistence:
    enabled: true
    existingClaim: ""
    size: 1Gi
    storageClass: ""
  # Fields of the policy, such as `min_remote_tokens: 512`. They override the stored values,
  # and on etcd `kvrelay policy set` cannot change them.
  policy: {}
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 2Gi}
  # A constraint without a labelSelector gets one for its own pods.
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: DoNotSchedule
      nodeTaintsPolicy: Honor
    - topologyKey: topology.kubernetes.io/zone
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
  maxUnavailable: 1 # The disruption budget, with several replicas.
  # It also takes `image`, for one built with FLAVOR=control, and the keys of `pools` from `env` down.

# An etcd of yours. Its credentials are mounted once there are endpoints, even with SQLite as the
# store, so that `kvrelay store copy` can run in the pod.
etcd:
  endpoints: [] # HOST:PORT
  prefix: "" # Default: NAMESPACE.NAME, so that releases can share an etcd.
  ca: {secret: "", key: ca.crt} # Turns TLS on.
  # Has tls.crt and tls.key. If etcd has users, it refuses a certificate with a common name.
  clientCertificateSecret: ""
  user: ""
  password: {secret: "", key: password}

# What prefill, decode and ffn share. A key under one of those replaces the key here, except that
# `env` is merged.
pools:
  vllmArgs: [] # After the release's own.
  sidecarArgs: [] # For `kvrelay sidecar`, such as --micro-batches=2.
  # An engine gets a GPU for each rank, and an FFN worker one, unless `resources.limits` has this.
  gpuResource: nvidia.com/gpu
  resources:
    requests: {cpu: "2", memory: 8Gi}
  shmSize: 2Gi # Counts as the pod's memory.
  drainTimeout: 300
  # How long a sidecar serves on before its drain starts, while proxies learn that it is leaving.
  endpointDelay: 10
  # How long a client's idle connection stays open. Default: 30, or 650 with httpRoute or
  # inferencePool, since cloud load balancers reuse a connection for 600.
  idleTimeout: null
  # /health or /ready, for sidecars.
  readinessPath: /health
  maxUnavailable: 1 # The disruption budget.
  updateStrategy: {type: RollingUpdate}
  hostNetwork: false
  # NAME: text, or NAME: {valueFrom: ...}.
  env: {}
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  initContainers: []
  volumes: []
  volumeMounts: []
  # Merged over the release's own.
  podSecurityContext: {}
  securityContext: {}

prefill:
  replicas: 1
  tensorParallel: 1
  pipelineParallel: 1
  dataParallel: 1
  # Through KEDA, to kvrelay_recommended_instances. `query` and `threshold` replace that.
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 8}

decode:
  replicas: 1
  tensorParallel: 1
  pipelineParallel: 1
  dataParallel: 1
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 8}

# Keeps a mixture-of-experts model's experts in a pool of tensorParallel x pipelineParallel shards.
ffn:
  enabled: false
  replicas: 2 # Workers in all. With two for each shard, a restart holds nothing up.
  tensorParallel: 1
  pipelineParallel: 1
  # To kernels that are busy 70% of the time.
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8}

# The OpenAI and Anthropic APIs.
service:
  type: ClusterIP
  port: 8000
  annotations: {}
  tlsSecret: "" # Has tls.crt and tls.key. Without it, the APIs are plain HTTP.

# For the Gateway API. The route has no timeout, and leads to the InferencePool if there is one.
httpRoute:
  enabled: false
  parentRefs: [] # Such as `{name: public, namespace: gateways}`.
  hostnames: []
  paths: [/v1] # Prefixes. Not /, since /metrics asks for no key.

# For the Gateway API's inference extension. The pool holds every sidecar.
inferencePool:
  enabled: false
  # A picker of yours, such as `{name: picker, port: {number: 9002}}`. By default it fails open.
  endpointPickerRef: {}

# Each list holds NetworkPolicy peers. Members always reach each other.
networkPolicy:
  enabled: true
  clients: # The API. By default, the release's namespace.
    - podSelector: {}
  gateways: [] # The API too: the proxies behind httpRoute, and inferencePool's endpoint picker.
  operators: [] # The admin API and the status page. `kubectl exec` and `port-forward` need none.
  monitoring: [] # Every /metrics.
  otherMembers: [] # Members that no label selects, such as pods on the host's network.
  # Allows only DNS, members, etcd's ports and these rules. Add the model hub and the collector.
  restrictEgress: false
  egress: []

# For the Prometheus operator. The series get the labels that the alerts and the dashboard expect.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}
  # For sidecars that serve HTTPS. By default their certificate is not checked: no key is sent.
  sidecarTlsConfig: {}

keda:
  prometheus: "" # The URL of a Prometheus that scrapes this release.
  authenticationRef: {}
  authModes: ""
  # A model takes minutes to load, and a pod's prefix cache goes with it.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}

logFormat: json
tracing:
  endpoint: "" # An OTLP collector's URL.
  protocol: grpc

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# No pod calls the Kubernetes API. Annotations can give access to a bucket of models.
serviceAccount:
  existing: ""
  annotations: {}

fullnameOverride: ""
commonLabels: {}
clusterDomain: cluster.local
ipv6: false # Whether a pod's first address is IPv6.
