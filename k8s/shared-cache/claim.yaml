apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: degas-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
