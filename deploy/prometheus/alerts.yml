# A release is the targets that have the same `namespace` and `release` labels, which the chart's
# PodMonitors add. Targets with neither count as one release.
groups:
  - name: kvrelay
    rules:
      - alert: KvrelayControlPlaneDown
        # A control plane whose pod is gone is no target, so the other members show the release.
        expr: >-
          (group by (namespace, release) (up{job=~"kvrelay-(control|sidecar|ffn)"})
          unless on (namespace, release) up{job="kvrelay-control"} == 1)
          or absent(up{job=~"kvrelay-(control|sidecar|ffn)"})
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No control plane answers. Every request runs on one engine.

      - alert: KvrelayNoLeader
        expr: max by (namespace, release) (kvrelay_leader) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Every control plane stands by. Every request runs on one engine. Check etcd.

      - alert: KvrelayStoreDown
        expr: kvrelay_store_up == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: A control plane cannot reach etcd, so it can neither take over nor store changes.

      - alert: KvrelayNoReadyInstance
        expr: sum by (namespace, release) (kvrelay_instances{state="ready", role!="ffn"}) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No instance takes work. See `kvrelay instances list`.

      - alert: KvrelayServerErrors
        expr: >-
          sum by (namespace, release) (rate(kvrelay_sidecar_requests_total{status=~"5.."}[5m]))
          / sum by (namespace, release) (rate(kvrelay_sidecar_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests end in a server error."

      - alert: KvrelayChecksumMismatch
        expr: increase(kvrelay_attempt_failures_total{reason="checksum_mismatch"}[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: KV bytes were damaged on their way. The control plane's log names the link.

      - alert: KvrelayExpertShardUncovered
        expr: kvrelay_expert_shard_replicas == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: >-
            No FFN worker is ready for shard {{ $labels.shard }} of {{ $labels.model }}, so its
            engines take no work. See `kvrelay status`.

      - alert: KvrelayExpertOutage
        expr: increase(kvrelay_sidecar_expert_outages_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "Requests on {{ $labels.instance }} failed, since no FFN worker answered in time."

      - alert: KvrelayInstanceSilent
        expr: sum by (namespace, release) (kvrelay_instances{state="silent"}) > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: An instance has stopped answering. See `kvrelay instances list`.

      - alert: KvrelaySidecarCutOff
        expr: kvrelay_sidecar_control_plane_connected == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot join the control plane. Its log says why."

      - alert: KvrelayEngineMetricsMissing
        expr: kvrelay_sidecar_engine_metrics_up == 0 and kvrelay_sidecar_engine_ready == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} relays no vllm:* series, so alerts on those are blind."

      - alert: KvrelayEngineRestarting
        expr: increase(kvrelay_sidecar_engine_restarts_total[30m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "The engine of {{ $labels.instance }} keeps crashing."

      - alert: KvrelayTransfersFallingBack
        expr: >-
          sum by (namespace, release)
          (rate(kvrelay_transfers_total{state=~"recomputed|failed",reason!="not_cached"}[5m]))
          / sum by (namespace, release) (rate(kvrelay_transfers_total[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of transfers are recomputed or fail."

      - alert: KvrelayNotDisaggregating
        expr: rate(kvrelay_local_requests_total{reason=~"no_prefill|no_decode|incompatible"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Requests run on one engine: {{ $labels.reason }}. See `kvrelay status`."

      - alert: KvrelayLinkBlocked
        expr: kvrelay_blocked_links > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A KV link keeps failing and is out of use. See `kvrelay status`.

      - alert: KvrelayInstanceResting
        expr: kvrelay_resting_instances > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: An engine looks healthy but fails its requests. See `kvrelay instances list`.

      - alert: KvrelayRequestQuarantined
        expr: increase(kvrelay_sidecar_quarantines_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: A request is suspected of stopping engines. See the log of {{ $labels.instance }}.

      - alert: KvrelayOverloaded
        expr: rate(kvrelay_refusals_total{reason="overloaded"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Clients are getting 429. The block pools are full, and so is the queue.

      - alert: KvrelayPinsLeaking
        expr: kvrelay_pinned_blocks > 0 and kvrelay_active_requests == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance_id }} pins blocks for no request."

      - alert: KvrelayTooFewInstances
        expr: >-
          sum by (namespace, release) (kvrelay_recommended_instances)
          > sum by (namespace, release) (kvrelay_instances{state="ready", role!="ffn"})
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: The work calls for more instances than are ready. See `kvrelay status`.

      - alert: KvrelayControlPlaneBusy
        expr: rate(process_cpu_seconds_total{job="kvrelay-control"}[5m]) > 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The control plane is near the limit of one core, and pairing will slow down.
