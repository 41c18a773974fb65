# Delete a worker pod while it trains, and it goes on from the same step. It needs no storage.
apiVersion: kubecollective.io/v1alpha1
kind: CollectiveGroup
metadata: {name: snapshots}
spec:
  releaseAfterFinishedSeconds: 600
  recovery:
    snapshots: {memory: 64Mi, copies: 2}
  workers:
  - replicas: 2
    preload: true
    command: [python, /code/train.py, "100"]
    template:
      spec:
        containers:
        - name: worker
          volumeMounts:
          - {name: code, mountPath: /code}
        volumes:
        - {name: code, configMap: {name: snapshots-code}}
