apiVersion: kubecollective.io/v1alpha1
kind: CollectiveGroup
metadata: {name: rl}
spec:
  workers:
  - {role: trainer, replicas: 2}
  - role: rollout
    replicas: 2
    defaultProcessGroup: false  # an inference engine makes its own default process group
    env: [{name: TEMPERATURE, value: "0.7"}]
  links:
  - name: weights
    members: [{role: trainer, ranks: [0]}, {role: rollout}]
