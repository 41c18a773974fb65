apiVersion: kubecollective.io/v1alpha1
kind: CollectiveGroup
metadata: {name: ddp}
spec:
  releaseAfterFinishedSeconds: 600  # keeps the pods, and so their logs, after the job ends
  workers:
  - replicas: 2
    ranksPerPod: 2
    command: [python, /code/train.py]
    template:  # a real job has its code in its image
      spec:
        containers:
        - name: worker
          volumeMounts: [{name: code, mountPath: /code}]
        volumes:
        - {name: code, configMap: {name: ddp-code}}
