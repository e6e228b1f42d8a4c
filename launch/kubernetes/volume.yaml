# The output and its checkpoints. This is not in the kustomization, so that `kubectl delete -k`
# keeps them. For job.yaml, volume-one-node.yaml is enough.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dpar-output
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
