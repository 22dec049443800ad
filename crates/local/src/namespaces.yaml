apiVersion: v1
kind: Namespace
metadata:
  name: sluice-system
---
apiVersion: v1
kind: Namespace
metadata:
  name: default
  labels:
    sluice.dev/managed: "true"
---
# A namespace takes no pod without it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: default
  namespace: default
