# Prometheus alert rules for the metrics that `sagas dashboard` serves at /metrics.
groups:
  - name: sagas
    rules:
      - alert: SagaRunParked
        expr: sagas_oldest_parked_seconds > 300
        labels: {severity: page}
        annotations:
          summary: A run has waited five minutes for a person. See `sagas list --state manual_intervention`.
      - alert: SagaSweepsHaveStopped
        expr: sagas_last_sweep_seconds > 60 or absent(sagas_last_sweep_seconds)
        for: 1m
        labels: {severity: page}
        annotations:
          summary: No worker has swept for a minute, so timeouts and retries do not fire.
      - alert: SagaWorkIsStalled
        expr: sagas_stalled_seconds > 60
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.task }} on {{ $labels.queue }} does not move ({{ $labels.cause }}). See `sagas check`."
      - alert: SagaQueueIsBehind
        expr: sagas_ready_age_seconds > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Work on {{ $labels.queue }} has waited two minutes for a worker."
      - alert: SagaOutcomesAreUnknown
        expr: increase(sagas_attempts_total{outcome="unknown"}[10m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.saga }}.{{ $labels.operation }} keeps ending unknown. Is its provider down?"
