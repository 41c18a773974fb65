# kubectl apply -k examples/ddp
resources: [group.yaml]
configMapGenerator:
- name: ddp-code
  files: [train.py]
  options: {disableNameSuffixHash: true}
