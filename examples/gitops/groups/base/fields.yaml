# Tells Kustomize's `images` where a group has its image.
images:
- {kind: CollectiveGroup, path: spec/image}
