# Where Kubeflow's own examples put their jobs.
apiVersion: v1
kind: Namespace
metadata:
  name: kubeflow
  labels:
    sluice.dev/managed: "true"
