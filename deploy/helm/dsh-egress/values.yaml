# Objects have fixed names, since agents find the gateway by its Service's name. Install one release to a namespace.
variant: gateway # or sidecar

# Point these at your registry.
images:
  proxy: dsh-egress:0.1.0
  rules: dsh-egress-rules:0.1.0
  dsh: dsh:0.1.0-rc.8

# The organisation's policy, as text: --set-file policy=policy.yaml. By default, files/policy.yaml.
policy: ""
# More files beside it, by name, such as a list or signing.pub.
policyFiles: {}

# Secrets that you make. A change to any of them is taken up with no restart.
secrets:
  ca: dsh-egress-ca
  keys: dsh-egress-keys
  clients: "" # for the gateway: one with the key `clients`, which holds a clients file

# With `audit.sinks`, records wait here. It holds six files of 64 MiB, and more while a receiver is down.
stateSize: 2Gi

job:
  example: true # for the gateway: a suspended Job that shows what an agent's pod needs
  args: [--profile, headless, Say hello.]

gateway:
  # Add your pod range if it is a global IPv6 one.
  allowClients: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, "fc00::/7"]
  minReplicas: 2
  maxReplicas: 10

monitoring:
  # For the gateway: a ServiceMonitor and a PrometheusRule, which need the Prometheus Operator, and a Grafana dashboard.
  enabled: false
  namespace: monitoring # whose pods may scrape
  labels: {}
