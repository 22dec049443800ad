# Slurm runs a pod on whatever becomes of its virtual Node. But Kubernetes would delete the pods of a
# Node that has gone, or that has a NoExecute taint, as it gets while no controller runs. It first marks
# each pod as disrupted, and gives up if that is refused. This refuses it, and needs no part of Sluice.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sluice-slurm-pods
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods/status]
  matchConditions:
    # A pod gets the annotation as it is bound, and the condition when it is first reported on.
    - name: on-slurm
      expression: >-
        oldObject.spec.?nodeName.orValue('').startsWith('sluice-') &&
        (oldObject.spec.nodeName == 'sluice-' + oldObject.metadata.?annotations[?'sluice.dev/slurm-pool'].orValue('') ||
        oldObject.status.?conditions.orValue([]).exists(c, c.type == 'sluice.dev/SlurmSubmitted'))
    - name: not-deleted
      expression: "!has(oldObject.metadata.deletionTimestamp)"
  variables:
    - name: causes
      expression: "['DeletionByPodGC', 'DeletionByTaintManager']"
  validations:
    - reason: Forbidden
      message: the pod runs on Slurm, whatever becomes of its virtual Node; to stop it, delete it
      expression: >-
        !object.status.?conditions.orValue([]).exists(c,
        c.type == 'DisruptionTarget' && c.status == 'True' && c.?reason.orValue('') in variables.causes) ||
        oldObject.status.?conditions.orValue([]).exists(c,
        c.type == 'DisruptionTarget' && c.status == 'True' && c.?reason.orValue('') in variables.causes)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sluice-slurm-pods
spec:
  policyName: sluice-slurm-pods
  validationActions: [Deny]
