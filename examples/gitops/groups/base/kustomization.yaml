resources: [group.yaml]
configurations: [fields.yaml]
