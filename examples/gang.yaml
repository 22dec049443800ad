# Unlike pods that share sluice.dev/group are one job: here, a chief and two workers.
# `sluice submit` gives each its SLUICE_ROLE and SLUICE_ROLE_INDEX.
apiVersion: v1
kind: Pod
metadata:
  name: train-chief
  annotations:
    sluice.dev/group: train
    sluice.dev/group-size: "3"
    sluice.dev/duration: 1h
    sluice.dev/simulate-seconds: "3"
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox
      command: [sh, -c, 'echo "$SLUICE_ROLE $SLUICE_ROLE_INDEX"']
      resources:
        requests:
          cpu: 250m
---
apiVersion: v1
kind: Pod
metadata:
  name: train-worker-0
  annotations:
    sluice.dev/group: train
    sluice.dev/group-size: "3"
    sluice.dev/duration: 1h
    sluice.dev/simulate-seconds: "3"
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox
      command: [sh, -c, 'echo "$SLUICE_ROLE $SLUICE_ROLE_INDEX"']
      resources:
        requests:
          cpu: 500m
---
apiVersion: v1
kind: Pod
metadata:
  name: train-worker-1
  annotations:
    sluice.dev/group: train
    sluice.dev/group-size: "3"
    sluice.dev/duration: 1h
    sluice.dev/simulate-seconds: "3"
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox
      command: [sh, -c, 'echo "$SLUICE_ROLE $SLUICE_ROLE_INDEX"']
      resources:
        requests:
          cpu: 500m
