# The training service's identity and rights. It reads no Secret or ConfigMap.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sluice-training
  namespace: sluice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-training
rules:
  # patch writes a job's ledger, and delete is for ttlSecondsAfterFinished.
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs, tfjobs]
    verbs: [get, list, watch, patch, delete]
  # Some clusters ask for the right to finalizers before they allow blockOwnerDeletion.
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs/status, tfjobs/status, pytorchjobs/finalizers, tfjobs/finalizers]
    verbs: [update]
  # patch keeps a waiting pod's keys in step with its job.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch, create, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To find the time limit of a job that states none.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [sluice.dev]
    resources: [queues]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sluice-training
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sluice-training
subjects:
  - kind: ServiceAccount
    name: sluice-training
    namespace: sluice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sluice-training
  namespace: sluice-system
rules:
  # The right to create cannot be limited by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [sluice-training]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sluice-training
  namespace: sluice-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sluice-training
subjects:
  - kind: ServiceAccount
    name: sluice-training
    namespace: sluice-system
