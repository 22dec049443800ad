# One pod. On the simulated nodes of `sluice up`, it ends after sluice.dev/simulate-seconds.
apiVersion: v1
kind: Pod
metadata:
  name: hello
  annotations:
    sluice.dev/duration: 5m
    sluice.dev/simulate-seconds: "2"
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: busybox
      command: [sh, -c, 'echo "hello from trial ${SLUICE_ARRAY_INDEX:-0}"']
      resources:
        requests:
          cpu: 500m
          memory: 64Mi
