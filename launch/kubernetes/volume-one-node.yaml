# In place of volume.yaml, for job.yaml. Kubernetes gives a ReadWriteOnce volume to the pod's
# fsGroup, so the job can write to it with no further set-up.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dpar-output
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
