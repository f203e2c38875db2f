# Quantizes one checkpoint against the service. The volume and the secret are yours to supply: see
# docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - job.yaml
images:
  - {name: quantd, newTag: 0.2.0}
