# Also adds replicas while calls wait for memory, which uses no CPU. It needs a metrics adapter: see
# docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: scaling.yaml
    target: {kind: HorizontalPodAutoscaler, name: quantd}
