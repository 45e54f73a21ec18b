# Prometheus alert rules for tower-sluice. docs/troubleshooting.md says what to do about each.
groups:
  - name: tower-sluice
    rules:
      - alert: SluiceLimitCollapsed
        expr: adaptive_concurrency_current_limit <= 1 and adaptive_concurrency_queue_depth > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} sends one request at a time while others wait"

      - alert: SluiceLimitRefusing
        expr: >-
          sum by (name) (rate(adaptive_concurrency_rejected_total[5m]))
          > 0.05 * sum by (name) (rate(adaptive_concurrency_released_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The limit {{ $labels.name }} refuses more than 1 request for every 20 that it sends"

      - alert: SluiceBucketRefusing
        expr: >-
          sum by (name) (rate(leaky_bucket_rejected_total[5m]))
          > 0.05 * sum by (name) (rate(leaky_bucket_released_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The bucket {{ $labels.name }} refuses more than 1 request for every 20 that it sends"

      - alert: SluiceWarmupUnhealthy
        expr: warmup_unhealthy == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The dedicated backend of {{ $labels.name }} keeps failing"

      - alert: SluiceWarmupSteppedBack
        expr: warmup_stage < max_over_time(warmup_stage[1h])
        labels: { severity: warning }
        annotations:
          summary: "The warm-up {{ $labels.name }} went back to stage {{ $value }}"

      - alert: SluiceWarmupStoreFailing
        expr: rate(warmup_store_errors_total[5m]) > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "The store of {{ $labels.name }} fails, so all traffic goes to shared"

      - alert: SluiceFleetBucketDown
        expr: sluice_redis_bucket_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The bucket {{ $labels.name }} gets no leases, so it refuses or runs at its fallback rate"
