# kubectl apply -k examples/elastic
resources: [group.yaml]
configMapGenerator:
- name: elastic-code
  files: [train.py]
  options: {disableNameSuffixHash: true}
