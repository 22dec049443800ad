# The FluxJobs that mirror Sluice's jobs. fluxqueue's own CRD serves as well.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: fluxjobs.jobs.converged-computing.org
spec:
  group: jobs.converged-computing.org
  names: {kind: FluxJob, listKind: FluxJobList, plural: fluxjobs, singular: fluxjob}
  scope: Namespaced
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Status, type: string, jsonPath: .status.submitStatus}
        - {name: Nodes, type: integer, jsonPath: .spec.nodes}
        - {name: Duration, type: integer, jsonPath: .spec.duration}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: One job in Sluice's queue, in Flux's terms. Sluice writes it; editing it changes nothing.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              properties:
                name: {type: string, description: The workload's name.}
                type: {type: integer, description: "0 for a pod, 1 for a Job, absent for a group."}
                jobspec: {type: string, description: "What it asks for, as a version 1 jobspec in YAML."}
                nodes: {type: integer, format: int32, description: How many pods it runs at once.}
                duration: {type: integer, format: int32, description: "Its limit in seconds, or 0 for none."}
                reservation: {type: boolean, description: Whether it may reserve future capacity.}
                object: {type: string, format: byte, description: Never filled.}
                resources:
                  type: object
                  properties:
                    nodes:
                      type: array
                      items: {type: string}
                      description: The node of each pod, once it is placed.
            status:
              type: object
              properties:
                submitStatus:
                  type: string
                  description: statusNew, statusSubmit, statusError or statusCancel.
