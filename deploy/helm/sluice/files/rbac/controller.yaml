# The controller's identity and rights. It reads no Secret or ConfigMap.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sluice-controller
  namespace: sluice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sluice-controller
rules:
  # What work is placed on, and limited by.
  - apiGroups: [""]
    resources: [nodes, namespaces, resourcequotas, persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceslices]
    verbs: [list, watch]
  # The owners whose keys pods inherit. Room is also held for the pods that DaemonSets will create.
  - apiGroups: [apps]
    resources: [replicasets, deployments, statefulsets, daemonsets]
    verbs: [list, watch]
  - apiGroups: [batch]
    resources: [cronjobs]
    verbs: [list, watch]
  # Patched to be resumed, suspended or expired, and created for jobs submitted through the API.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, get, patch, create]
  # get and patch pin a gated pod, delete evicts, and create is for submitted jobs and dry runs.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, get, patch, delete, create]
  - apiGroups: [""]
    resources: [pods/binding, events]
    verbs: [create]
  # For `sluice logs`, whose callers must have this right themselves.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # The defaults to apply where a dry run is refused.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list]
  # Queues, and what bears on preemption. A victim's status gets the DisruptionTarget condition.
  - apiGroups: [sluice.dev]
    resources: [queues]
    verbs: [list, watch]
  - apiGroups: [sluice.dev]
    resources: [queues/status]
    verbs: [patch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # Other projects' resources, each optional. Volcano's status is no subresource.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  - apiGroups: &pod-groups
      [scheduling.volcano.sh, scheduling.x-k8s.io, scheduling.sigs.k8s.io, scheduling.godel.kubewharf.io]
    resources: [podgroups]
    verbs: [list, watch, patch]
  - apiGroups: *pod-groups
    resources: [podgroups/status]
    verbs: [patch]
  - apiGroups: [node.katalyst.kubewharf.io]
    resources: [customnoderesources]
    verbs: [list, watch]
  - apiGroups: [node.godel.kubewharf.io]
    resources: [nmnodes]
    verbs: [list, watch]
  - apiGroups: [scheduling.godel.kubewharf.io]
    resources: [reservations]
    verbs: [list, watch, create, delete]
  - apiGroups: [scheduling.godel.kubewharf.io]
    resources: [movements]
    verbs: [list, watch]
  - apiGroups: [scheduling.godel.kubewharf.io]
    resources: [reservations/status, movements/status]
    verbs: [patch]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [list, watch]
  - apiGroups: [leaderworkerset.x-k8s.io]
    resources: [leaderworkersets]
    verbs: [list, watch]
  - apiGroups: [jobs.converged-computing.org]
    resources: [fluxjobs]
    verbs: [list, watch, create, patch]
  - apiGroups: [jobs.converged-computing.org]
    resources: [fluxjobs/status]
    verbs: [patch]
  # Checking the callers of the queue's API.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sluice-controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sluice-controller
subjects:
  - kind: ServiceAccount
    name: sluice-controller
    namespace: sluice-system
