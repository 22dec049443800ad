# A tenant's share of the cluster. docs/tenants.md explains each field.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: queues.sluice.dev
spec:
  group: sluice.dev
  scope: Cluster
  names: {kind: Queue, listKind: QueueList, plural: queues, singular: queue}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Parent, type: string, jsonPath: .spec.parent}
        - {name: Weight, type: integer, jsonPath: .spec.weight}
        - {name: Guaranteed, type: string, jsonPath: .status.summary.guaranteed}
        - {name: Limit, type: string, jsonPath: .status.summary.limit}
        - {name: Usage, type: string, jsonPath: .status.summary.usage}
        - {name: Waiting, type: integer, jsonPath: .status.waiting}
        - {name: Running, type: integer, jsonPath: .status.running}
        - {name: Problem, type: string, jsonPath: .status.problem}
      schema:
        openAPIV3Schema:
          description: A tenant's share of the cluster. Jobs name it with the key sluice.dev/queue.
          type: object
          x-kubernetes-validations:
            - rule: "!has(self.spec) || !has(self.spec.parent) || self.spec.parent != self.metadata.name"
              message: a queue cannot be its own parent
              fieldPath: .spec.parent
          properties:
            spec:
              type: object
              default: {}
              x-kubernetes-validations:
                - &within-limit
                  rule: >-
                    !has(self.guaranteed) || !has(self.limit) || self.guaranteed.all(name,
                      !(name in self.limit) ||
                      !(type(self.guaranteed[name]) == int ? quantity('0').add(int(self.guaranteed[name])) : quantity(self.guaranteed[name]))
                        .isGreaterThan(type(self.limit[name]) == int ? quantity('0').add(int(self.limit[name])) : quantity(self.limit[name])))
                  message: no resource may be guaranteed more than its limit
                  fieldPath: .guaranteed
              properties:
                parent:
                  description: The queue above it, whose quotas count its jobs too.
                  type: string
                  maxLength: 253
                  x-kubernetes-validations:
                    - rule: "!format.dns1123Subdomain().validate(self).hasValue()"
                      message: must be the name of a queue, such as "research"
                weight:
                  description: Its share among its siblings.
                  type: integer
                  default: 1
                  minimum: 1
                  maximum: 1000000
                guaranteed:
                  description: What it can always have. By default, the sum of its children's.
                  <<: &amounts
                    type: object
                    maxProperties: 64
                    x-kubernetes-validations:
                      - rule: >-
                          self.all(name, name in ['cpu', 'memory', 'pods', 'ephemeral-storage'] ||
                            name.startsWith('hugepages-') ||
                            (name.contains('/') && !name.startsWith('requests.') && !name.startsWith('limits.')))
                        message: name resources as a pod does, such as cpu, memory or nvidia.com/gpu
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                      maxLength: 32
                      x-kubernetes-validations:
                        - rule: "type(self) == int ? self >= 0 : isQuantity(self) && !self.startsWith('-')"
                          message: must be a quantity of at least zero, such as "8", "500m" or "16Gi"
                limit:
                  description: What it can never exceed. A resource that is not named has no limit.
                  <<: *amounts
                nodeQuotas:
                  description: Quotas that count only what is used on nodes with a label.
                  type: array
                  maxItems: 64
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [label, value]
                  items:
                    type: object
                    required: [label, value]
                    x-kubernetes-validations: [*within-limit]
                    properties:
                      label:
                        description: The key of the node label.
                        type: string
                        maxLength: 317
                        x-kubernetes-validations:
                          - rule: "!format.qualifiedName().validate(self).hasValue()"
                            message: must be the key of a node label, such as "nvidia.com/gpu.product"
                      value:
                        description: Its value.
                        type: string
                        maxLength: 63
                      guaranteed:
                        description: What it can always have on those nodes.
                        <<: *amounts
                      limit:
                        description: What it can never exceed on those nodes.
                        <<: *amounts
                namespaces:
                  description: The namespaces that may use it. By default, all.
                  type: array
                  maxItems: 10000
                  x-kubernetes-list-type: set
                  items:
                    type: string
                    maxLength: 63
                    x-kubernetes-validations:
                      - rule: "!format.dns1123Label().validate(self).hasValue()"
                        message: must be the name of a namespace
                defaultDuration:
                  description: The time limit of a job that states none.
                  <<: &duration
                    x-kubernetes-int-or-string: true
                    maxLength: 64
                    x-kubernetes-validations:
                      - rule: >-
                          type(self) == int ? self >= 1 && self <= 315360000 :
                            self.matches('[1-9]') && (
                              self.matches('^([0-9]+|([0-9]+-([01]?[0-9]|2[0-3])|[0-9]+):[0-5]?[0-9]:[0-5]?[0-9])$') ||
                              self.matches('^([0-9]+([.][0-9]+)? *(ms|s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|wks?|weeks?|months?|y|yrs?|years?) *)+$'))
                        message: >-
                          must be a duration from 1 second to 3650 days, such as "5400", "90m", "1h30m",
                          "01:30:00" or "2-00:00:00"
                maxDuration:
                  description: The longest time limit that a job may have.
                  <<: *duration
                paused:
                  description: It starts no job. Those that run go on.
                  type: boolean
            status:
              description: Across all pools, and including the queues below it.
              type: object
              properties:
                observedGeneration: {type: integer}
                usage:
                  description: What its jobs hold now.
                  type: object
                  additionalProperties: {type: string}
                nodeUsage:
                  description: What its jobs hold now on nodes with each label that a quota names.
                  type: array
                  items:
                    type: object
                    properties:
                      label: {type: string}
                      value: {type: string}
                      usage:
                        type: object
                        additionalProperties: {type: string}
                waiting:
                  description: Jobs that have no place yet.
                  type: integer
                running:
                  description: Jobs that are starting or running.
                  type: integer
                problem:
                  description: Why it starts no job.
                  type: string
                summary:
                  description: The columns of `kubectl get queues`, for people to read.
                  type: object
                  properties:
                    guaranteed: {type: string}
                    limit: {type: string}
                    usage: {type: string}
