apiVersion: v2
name: sluice
description: Batch scheduling for Kubernetes, queued in Postgres
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
