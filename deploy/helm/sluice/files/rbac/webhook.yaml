# The webhook's identity. It writes nothing, and reads only whether a new pod's claims are bound.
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
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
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
