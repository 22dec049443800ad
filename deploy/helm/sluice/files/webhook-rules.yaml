# Which requests the webhook sees. Each fails while no replica answers, so the conditions let
# through whatever the webhook would not change or refuse: administrators' DaemonSets and their pods,
# finalizers, scaling, shrinking, and the controller's own writes. The chart and `sluice up` complete
# each clientConfig. The number 256 is the limit on labels in crates/workloads/src/limits.rs.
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
      - name: not-an-administrators-daemon
        expression: >-
          (request.userInfo.username != 'system:serviceaccount:kube-system:daemon-set-controller' &&
            !(request.userInfo.username == 'system:kube-controller-manager' &&
              object.metadata.?ownerReferences.orValue([]).exists(owner,
                owner.kind == 'DaemonSet' && owner.?controller.orValue(false)))) ||
          object.spec.?schedulerName.orValue('') == 'sluice'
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
      - name: gate-lifted-or-rules-or-keys-changed
        expression: >-
          ['tolerations', 'affinity', 'nodeSelector'].exists(field,
            object.spec[?field] != oldObject.spec[?field]) ||
          (size(object.metadata.?labels.orValue({})) > 256 &&
            object.metadata.?labels != oldObject.metadata.?labels) ||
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

  - name: pod-resizes.sluice.dev
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods/resize]
        operations: [UPDATE]
    matchConditions:
      - name: a-request-may-rise
        expression: >-
          object.spec.?resources != oldObject.spec.?resources ||
          ['containers', 'initContainers'].exists(list,
            object.spec[?list].orValue([]).exists(now,
              !oldObject.spec[?list].orValue([]).exists(was,
                was.name == now.name &&
                (now.?resources == was.?resources ||
                  now.?resources.?requests.orValue({}).all(name,
                    !quantity(now.resources.requests[name]).isGreaterThan(
                      quantity(was.?resources.?requests[?name].orValue('0'))))))))
    clientConfig: *client
    namespaceSelector: *managed
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 10

  - name: daemon-sets.sluice.dev
    rules:
      - apiGroups: [apps]
        apiVersions: [v1]
        resources: [daemonsets]
        operations: [CREATE, UPDATE]
    matchConditions:
      # Whoever may run daemons in kube-system is beyond the queue already.
      - name: template-written-by-a-tenant
        expression: >-
          (oldObject == null || object.spec.template != oldObject.spec.template) &&
          !authorizer.group('apps').resource('daemonsets').namespace('kube-system').check('create').allowed()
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
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [replicationcontrollers]
        operations: [CREATE, UPDATE]
    matchConditions:
      - *not-an-update-by-the-controller
      # Looks each way between the old and the new, at every metadata that can hold keys.
      - name: created-or-job-started-or-stopped-or-template-or-keys-changed
        expression: >-
          oldObject == null ||
          (request.kind.kind == 'Job' && object.spec.?suspend != oldObject.spec.?suspend) ||
          object.spec.?template != oldObject.spec.?template ||
          object.spec.?jobTemplate != oldObject.spec.?jobTemplate ||
          (size(object.metadata.?labels.orValue({})) > 256 &&
            object.metadata.?labels != oldObject.metadata.?labels) ||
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
