# Three pods that start together, or not at all.
apiVersion: batch/v1
kind: Job
metadata:
  name: render
  labels:
    team: vision
  annotations:
    sluice.dev/duration: 30m
spec:
  parallelism: 3
  completions: 3
  completionMode: Indexed
  template:
    metadata:
      annotations:
        sluice.dev/simulate-seconds: "3"
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: busybox
          command: [sh, -c, 'echo "frame $JOB_COMPLETION_INDEX"']
          resources:
            requests:
              cpu: 500m
              memory: 128Mi
