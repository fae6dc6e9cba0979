apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - serviceaccount.yaml
  - deployment.yaml
  - job.yaml

patches:
  - path: sidecar.yaml
    target:
      labelSelector: leasepool=sidecar

# Set each newName to an image of yours.
images:
  - name: leasepool
    newName: registry.example/leasepool
    newTag: 0.1.0
  - name: orders
    newName: registry.example/orders
    newTag: 1.0.0
