# The scrape of serve.yaml, for the Prometheus Operator. Annotations would not do, since /metrics needs the key.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {name: zq-serve}
spec:
  selector: {matchLabels: {app: zq-serve}}
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      authorization: {credentials: {name: zq-serve, key: key}}
