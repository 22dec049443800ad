# What the controller needs to serve Kuscia's joint reservations. Do not apply it where Kuscia's
# own controllers run: both would judge each group.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-controller-kuscia
rules:
  # patch fills in the names of a group's TaskResources.
  - apiGroups: [kuscia.secretflow]
    resources: [taskresourcegroups]
    verbs: [list, watch, get, patch]
  - apiGroups: [kuscia.secretflow]
    resources: [taskresourcegroups/status]
    verbs: [patch]
  # Their status is no subresource.
  - apiGroups: [kuscia.secretflow]
    resources: [taskresources]
    verbs: [list, watch, get, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sluice-controller-kuscia
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sluice-controller-kuscia
subjects:
  - kind: ServiceAccount
    name: sluice-controller
    namespace: sluice-system
