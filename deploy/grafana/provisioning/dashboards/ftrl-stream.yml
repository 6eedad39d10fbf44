apiVersion: 1
providers:
  - name: ftrl-stream
    type: file
    options:
      path: /etc/grafana/dashboards
