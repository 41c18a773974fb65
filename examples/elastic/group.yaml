# Trains on two nodes, goes on with one while the other is lost, and grows back.
apiVersion: kubecollective.io/v1alpha1
kind: CollectiveGroup
metadata: {name: elastic}
spec:
  releaseAfterFinishedSeconds: 600
  recovery: {shrinkAfterSeconds: 0}
  workers:
  - replicas: 2
    minReplicas: 1
    preload: true
    command: [python, /code/train.py, /checkpoints, "5000"]
    template:
      spec:
        affinity:
          podAntiAffinity:  # one pod on each node. Pods that take all of a node's GPUs need no rule
            requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {kubecollective.io/group: elastic, kubecollective.io/role: worker}
        containers:
        - name: worker
          volumeMounts:
          - {name: code, mountPath: /code}
          - {name: checkpoints, mountPath: /checkpoints}
        volumes:
        - {name: code, configMap: {name: elastic-code}}
        # Create this claim first. It must be ReadWriteMany, so that all nodes see the same files.
        - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}
