apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - mpijob.yaml # Or job.yaml, for one node with no operator.

images:
  - name: dpar
    newName: registry.example.com/dpar
    newTag: cuda

configMapGenerator:
  - name: dpar-config
    files: [config.yaml] # Add the Python files that it names.
  - name: size
    literals:
      - workers=2
      - gpus=4 # For each worker, which runs one rank on each.
    options:
      annotations: {config.kubernetes.io/local-config: "true"}
  - name: volume
    literals:
      # Most ReadWriteMany volumes keep their owner. Give a group that may write to yours.
      - group=1000
    options:
      annotations: {config.kubernetes.io/local-config: "true"}

# Nothing below needs editing.

generatorOptions:
  disableNameSuffixHash: true # kustomize cannot rename a ConfigMap inside an MPIJob.

replacements:
  - source: {kind: ConfigMap, name: size, fieldPath: data.workers}
    targets:
      - select: {kind: MPIJob}
        fieldPaths: [spec.mpiReplicaSpecs.Worker.replicas]
  - source: {kind: ConfigMap, name: size, fieldPath: data.gpus}
    targets:
      - select: {kind: MPIJob}
        fieldPaths:
          - spec.slotsPerWorker
          - spec.mpiReplicaSpecs.Worker.template.spec.containers.0.resources.limits.[nvidia.com/gpu]
      - select: {kind: Job}
        fieldPaths:
          - spec.template.spec.containers.0.env.[name=RANKS].value
          - spec.template.spec.containers.0.resources.limits.[nvidia.com/gpu]
  - source: {kind: ConfigMap, name: volume, fieldPath: data.group}
    targets:
      - select: {kind: MPIJob}
        fieldPaths:
          - spec.mpiReplicaSpecs.Launcher.template.spec.securityContext.fsGroup
          - spec.mpiReplicaSpecs.Worker.template.spec.securityContext.fsGroup
      - select: {kind: Job}
        fieldPaths: [spec.template.spec.securityContext.fsGroup]
