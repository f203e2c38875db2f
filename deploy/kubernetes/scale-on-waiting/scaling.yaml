# The autoscaler follows whichever metric asks for more replicas.
- op: add
  path: /spec/metrics/-
  value:
    type: Pods
    pods:
      metric: {name: quantd_waiting_calls}
      target: {type: AverageValue, averageValue: "4"}
# Calls stay in the queue that they joined, so a new replica shortens none at once. Without these
# limits, one burst would take every replica that is allowed.
- op: add
  path: /spec/behavior/scaleUp
  value:
    stabilizationWindowSeconds: 60
    policies:
      - {type: Pods, value: 2, periodSeconds: 120}
