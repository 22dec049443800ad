# docs/install.md is the manual, and values.schema.json describes every value.

image:
  repository: sluice
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

clusterName: home
ipFamily: IPv4

# Sluice's own settings, by section, as in docs/configuration.md. The chart sets addresses and paths.
config: {}

webhook:
  replicas: 2
  maxUnavailable: 1
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 1Gi}

controller:
  replicas: 2
  maxUnavailable: 1
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 4Gi}

queue:
  replicas: 2
  maxUnavailable: 1
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 4Gi}
  # Further DNS names by which clients reach the API.
  hosts: []
  service:
    type: ClusterIP
    annotations: {}

matcher:
  replicas: 2
  maxUnavailable: 1
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 4Gi}

training:
  enabled: false
  replicas: 2
  maxUnavailable: 1
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 1Gi}

dashboard:
  enabled: false
  replicas: 1
  maxUnavailable: 1
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 512Mi}
  # A Secret with the key `password`. By default one is made.
  passwordSecret: ""

postgres:
  # A Secret with your own database's URLs. Without it, the bundled server runs.
  existingSecret: ""
  urlKey: url
  readerUrlKey: reader-url
  # A Secret whose ca.crt signed your server's certificate.
  caSecret: ""
  # For trials: one server, with no TLS and no backups.
  bundled:
    image: docker.io/library/postgres:18
    persistent: true
    size: 8Gi
    storageClass: ""
    resources:
      requests: {cpu: 100m, memory: 256Mi}
      limits: {memory: 2Gi}

certificates:
  lifetimeDays: 90
  certManager:
    enabled: false
    # By default the chart makes an Issuer of its own.
    issuerRef: {}

slurm:
  # The bridge's host:port. Setting it lets the controller read every Secret, as a kubelet does.
  bridge: ""
  # The PEM authority of the API server's client certificate for kubelets, for `kubectl logs`.
  kubeletClientCa: ""

kuscia:
  enabled: false

crds:
  fluxJobs: false

# Each list holds NetworkPolicy peers. An empty one admits any address.
networkPolicy:
  enabled: true
  apiServerFrom: []
  apiFrom: []
  dashboardFrom: []
  metricsFrom:
    - namespaceSelector: {}

# For every pod of the chart.
pods:
  labels: {}
  annotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
