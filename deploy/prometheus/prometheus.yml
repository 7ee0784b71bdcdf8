global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: kvrelay-control
    authorization:
      credentials_file: /run/secrets/admin_token
    static_configs:
      - targets: [control:7071]

  - job_name: kvrelay-sidecar
    # Compose's DNS has one record per replica, so `--scale` needs no change here.
    dns_sd_configs:
      - names: [prefill, decode]
        type: A
        port: 8000
        refresh_interval: 10s
    relabel_configs:
      - source_labels: [__meta_dns_name]
        target_label: service

  # These exist only with docker-compose.ffn.yml.
  - job_name: kvrelay-ffn
    dns_sd_configs:
      - names: [ffn]
        type: A
        port: 8000
        refresh_interval: 10s
