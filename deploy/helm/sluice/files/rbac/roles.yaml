# Roles to bind to people. Neither is bound to anybody here.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-operator
rules:
  # `operate` is Sluice's own verb: it allows the controls that affect other tenants.
  - apiGroups: [sluice.dev]
    resources: [queues]
    verbs: [get, list, watch, operate]
  # To see, hold and requeue the jobs of every namespace.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, delete]
  # For `sluice get nodes`.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-viewer
rules:
  # For `kubectl get queues`, `sluice get queues` and `sluice get reservations`.
  - apiGroups: [sluice.dev]
    resources: [queues]
    verbs: [get, list, watch]
