apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - trainer.yaml
  - replica.yaml
  # - workers.yaml   # with join.distributed = true

images:
  - name: ftrl-stream
    newName: registry.example.com/ftrl-stream
    newTag: 0.1.0

labels:
  - pairs: { model: ctr }
    includeSelectors: true

# The map's name holds a hash of the file, so a change of settings restarts the pods.
configMapGenerator:
  - name: ftrl-settings
    files: [settings.toml]
