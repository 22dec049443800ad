# Which requests the webhook sees. Each fails while no replica answers, so the conditions let
# through whatever the webhook would not change or refuse: DaemonSets' pods, finalizers, scaling,
# and the controller's own writes. The chart and `sluice up` complete each clientConfig.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: sluice
webhooks:
  - name: pods.sluice.dev
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
    matchConditions:
      - name: not-a-daemon
        expression: >-
          request.userInfo.username != 'system:serviceaccount:kube-system:daemon-set-controller' &&
          !(request.userInfo.username == 'system:kube-controller-manager' &&
            object.metadata.?ownerReferences.orValue([]).exists(owner,
              owner.kind == 'DaemonSet' && owner.?controller.orValue(false)))
      - name: not-a-mirror
        expression: >-
          !('system:nodes' in request.userInfo.?groups.orValue([]) &&
            'kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({}))
    clientConfig: &client
      service: {namespace: sluice-system, name: sluice-webhook, path: /admit, port: 443}
    namespaceSelector: &managed
      matchLabels:
        sluice.dev/managed: "true"
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: [kube-system, sluice-system]
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 10

  - name: pod-updates.sluice.dev
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [UPDATE]
    matchConditions:
      - &not-an-update-by-the-controller
        name: not-an-update-by-the-controller
        expression: >-
          request.operation == 'CREATE' ||
          request.userInfo.username != 'system:serviceaccount:sluice-system:sluice-controller'
      - name: gate-lifted-or-keys-changed
        expression: >-
          (oldObject.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'sluice.dev/queue') &&
            !object.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'sluice.dev/queue')) ||
          [
            'katalyst.kubewharf.io/qos_level', 'katalyst.kubewharf.io/memory_enhancement',
            'godel.bytedance.com/pod-resource-type', 'godel.bytedance.com/pod-launcher',
            'godel.bytedance.com/ignore-pods-limit', 'godel.bytedance.com/aligned-resources'
          ].exists(key, ['labels', 'annotations'].exists(place,
            object.metadata[?place][?key] != oldObject.metadata[?place][?key])) ||
          [[object.metadata, oldObject.metadata], [oldObject.metadata, object.metadata]].exists(meta,
            ['labels', 'annotations'].exists(place,
              meta[0][?place].orValue({}).exists(key,
                key.startsWith('sluice.dev/') && meta[0][?place][?key] != meta[1][?place][?key])))
    clientConfig: *client
    namespaceSelector: *managed
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 10

  - name: workloads.sluice.dev
    rules:
      - apiGroups: [batch]
        apiVersions: [v1]
        resources: [jobs, cronjobs]
        operations: [CREATE, UPDATE]
      - apiGroups: [apps]
        apiVersions: [v1]
        resources: [deployments, replicasets, statefulsets]
        operations: [CREATE, UPDATE]
    matchConditions:
      - *not-an-update-by-the-controller
      # Looks each way between the old and the new, at every metadata that can hold keys.
      - name: created-or-job-started-or-stopped-or-keys-changed
        expression: >-
          oldObject == null ||
          (request.kind.kind == 'Job' && object.spec.?suspend != oldObject.spec.?suspend) ||
          [[object, oldObject], [oldObject, object]].exists(pair,
            [
              pair.map(it, it.?metadata.orValue({})),
              pair.map(it, it.?spec.?template.?metadata.orValue({})),
              pair.map(it, it.?spec.?jobTemplate.?metadata.orValue({})),
              pair.map(it, it.?spec.?jobTemplate.?spec.?template.?metadata.orValue({}))
            ].exists(meta,
              ['labels', 'annotations'].exists(place,
                meta[0][?place].orValue({}).exists(key,
                  key.startsWith('sluice.dev/') && meta[0][?place][?key] != meta[1][?place][?key]))))
    clientConfig: *client
    namespaceSelector: *managed
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 10
