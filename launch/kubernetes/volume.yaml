# The output and its checkpoints. This is not in the kustomization, so that `kubectl delete -k`
# keeps them. ReadWriteOnce is enough for job.yaml.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dpar-output
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
