# The webhook's identity. It writes nothing.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sluice-webhook
  namespace: sluice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-webhook
rules:
  # Whether a new pod's claims are bound.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  # Whether a limit could bear on a resize, while the queue service does not answer.
  - apiGroups: [sluice.dev]
    resources: [queues]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sluice-webhook
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sluice-webhook
subjects:
  - kind: ServiceAccount
    name: sluice-webhook
    namespace: sluice-system
