global:
  scrape_interval: 15s
  evaluation_interval: 30s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: ftrl-stream
    static_configs:
      - targets: [trainer:9464, replica:8080]
        labels: { model: ctr }
