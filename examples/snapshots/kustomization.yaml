# kubectl apply -k examples/snapshots
resources: [group.yaml]
configMapGenerator:
- name: snapshots-code
  files: [train.py]
  options: {disableNameSuffixHash: true}
