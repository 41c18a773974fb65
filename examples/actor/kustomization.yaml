resources:
  - group.yaml
configMapGenerator:
  - name: tally
    files: [tally.py]
    options: {disableNameSuffixHash: true}
