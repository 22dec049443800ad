# What the controller needs to be the kubelet of Slurm's virtual nodes. The chart applies it only
# with slurm.bridge set: it can read every Secret, and act as any ServiceAccount.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-controller-slurm
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [create, patch, delete]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # What pods refer to.
  - apiGroups: [""]
    resources: [configmaps, secrets, serviceaccounts, persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sluice-controller-slurm
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sluice-controller-slurm
subjects:
  - kind: ServiceAccount
    name: sluice-controller
    namespace: sluice-system
---
# The nodes' heartbeats.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sluice-controller-slurm
  namespace: kube-node-lease
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sluice-controller-slurm
  namespace: kube-node-lease
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sluice-controller-slurm
subjects:
  - kind: ServiceAccount
    name: sluice-controller
    namespace: sluice-system
