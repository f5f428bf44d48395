# Prometheus alert rules. Scrape each replica as its own target, with honor_labels.
# See docs/reference/metrics.md.
groups:
  - name: sandfleet-claims
    rules:
      - alert: SandfleetPoolEmpty
        # Over all clusters, since claims spill over. The max counts a pool once during a failover.
        expr: |
          sum by (namespace, name) (max by (namespace, name, cluster) (sandboxset_available_replicas)) == 0
          and sum by (namespace, name) (sandboxset_desired_replicas) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.namespace }}/{{ $labels.name }} has no sandbox to hand out
          description: "`sandfleet pools` says why it is short. If it only cannot keep up, raise its replicas."
      - alert: SandfleetPoolShort
        expr: |
          max by (namespace, name, cluster) (sandboxset_available_replicas)
          < max by (namespace, name, cluster) (sandboxset_desired_replicas) / 2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.namespace }}/{{ $labels.name }} is less than half full in {{ or $labels.cluster "hub" }}
          description: "`sandfleet pools` says why: often quota, room on the nodes, or an image that does not start."
      - alert: SandfleetClaimsFailing
        # Not the codes that callers bring on themselves, such as invalid or quota_exceeded.
        expr: |
          sum(rate(sandfleet_claims_total{result=~"no_stock|timeout|overloaded|setup_failed|unavailable"}[5m]))
          / sum(rate(sandfleet_claims_total{result=~"claimed|no_stock|timeout|overloaded|setup_failed|unavailable"}[5m]))
          > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of claims fail"
          description: "`sandfleet tail --service claimer --since 15m` shows each failure with its cause."
      - alert: SandfleetClaimsWaiting
        expr: sum by (namespace, pool) (sandfleet_claims_waiting) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Claims keep waiting for pool {{ $labels.namespace }}/{{ $labels.pool }}
          description: Raise the pool's replicas. `sandfleet explain CLAIM` says what holds one up.
      - alert: SandfleetNetworkUnconfined
        expr: sum by (cluster) (sandfleet_canary_namespaces{state=~"unconfined|unverified"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Sandboxes in {{ $labels.cluster }} are held back, since no NetworkPolicy is shown to confine them
          description: "`sandfleet doctor` names the namespaces, the cause and what to do."
      - alert: SandfleetCanaryOverdue
        expr: sum by (cluster) (sandfleet_canary_namespaces{state=~"overdue|pending"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The canary cannot test a NetworkPolicy in {{ $labels.cluster }}
          description: "`sandfleet doctor` says why. A day after the last proof, sandboxes are held back."

  - name: sandfleet-services
    rules:
      - alert: SandfleetMetricsAbsent
        expr: absent(sandfleet_info)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No Sandfleet service is being scraped
          description: The other alerts are blind. Run `sandfleet doctor`, and check Prometheus's targets.
      - alert: SandfleetServiceDown
        # By what ran lately, since any service may be left out of a deployment.
        expr: group by (service) (max_over_time(sandfleet_info[6h])) unless group by (service) (sandfleet_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.service }} answers
          description: Read its log and its pods' events. If it was removed on purpose, this ends after 6 hours.
      - alert: SandfleetReplicaDown
        expr: |
          group by (job, instance, service) (max_over_time(sandfleet_info[6h])) and on (job, instance) up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} at {{ $labels.instance }} does not answer"
          description: Read its log and its pod's events. If it was a shard's only replica, that shard stands still.
      - alert: SandfleetReplicaNotReady
        expr: |
          group by (job, instance, service) (sandfleet_info) and on (job, instance) sandfleet_ready == 0
          unless on (job, instance) sandfleet_gateway_draining == 1
          unless on (job, instance) sandfleet_connector_server_draining == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} at {{ $labels.instance }} is not ready"
          description: "`sandfleet doctor` says what it waits for."
      - alert: SandfleetNoLeader
        # A replica without caches has been given no shard, and stands for nothing.
        expr: |
          max by (service, shard) (
            (sandfleet_leader and on (job, instance) sandfleet_cache_fresh)
            * on (job, instance) group_left (service, shard) sandfleet_info
          ) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} has no leader{{ with $labels.shard }} of {{ . }}{{ end }}"
          description: Its replicas cannot take their Lease in the hub. Run `sandfleet doctor`.
      - alert: SandfleetWatchStale
        expr: min by (resource) (sandfleet_cache_fresh{cluster="hub"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The watch of {{ $labels.resource }} in the hub is stale
          description: Services create and delete nothing on a stale cache. `sandfleet status` shows the cause.
      - alert: SandfleetRetryBacklog
        expr: sum by (service) (sandfleet_retry_backlog * on (job, instance) group_left (service) sandfleet_info) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} keeps failing on {{ $value }} objects"
          description: "`sandfleet status` names them, with their errors."
      - alert: SandfleetEventsDropped
        expr: sum(increase(sandfleet_events_dropped_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Events were lost while NATS was away
          description: The event stream has a gap. Claims and sandboxes are not affected. Read NATS's log.
      - alert: SandfleetAuditEventsUnstored
        expr: sandfleet_audit_events_unstored > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: NATS does not take audit events
          description: They wait in a claimer. Run `sandfleet doctor`, and raise --audit-megabytes if the stream is full.
      - alert: SandfleetVersionsMixed
        expr: count(group by (version) (sandfleet_info)) > 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} releases of Sandfleet run together"
          description: Finish the upgrade. `sandfleet status` shows each replica's version.
      - alert: SandfleetGatewayNotFollowing
        expr: sandfleet_gateway_following == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The gateway at {{ $labels.instance }} gets no new routes
          description: It still serves the routes that it knows. Check NATS and route-keeper with `sandfleet doctor`.
      - alert: SandfleetGatewayOverloaded
        expr: sum(rate(sandfleet_gateway_requests_total{answered_by="gateway", status="503"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The gateway turns requests away
          description: Add replicas, or raise its --max-open.
      - alert: SandfleetSnapshotStoreFailing
        expr: sum(increase(sandfleet_snapshot_store_faults_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The snapshot store is full, fails, or holds a damaged snapshot
          description: The snapshot keeper's log has the cause. `sandfleet doctor` shows whether it can reach the store.

  - name: sandfleet-clusters
    rules:
      - alert: SandfleetClusterNotReady
        expr: max by (cluster) (sandfleet_cluster_ready) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Cluster {{ $labels.cluster }} is not Ready
          description: "`sandfleet clusters list` shows the first thing that is wrong."
      - alert: SandfleetConnectorLinkLost
        # Over all replicas, since one without a link passes its calls on.
        expr: sum by (cluster) (sandfleet_connector_server_links) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The connector of {{ $labels.cluster }} has no link, so its sandboxes cannot be reached
          description: The connector's log, in that member's sandfleet-system, says why it cannot link.
      - alert: SandfleetMemberWatchStale
        expr: min by (cluster) (sandfleet_cache_fresh{cluster!="hub"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A watch in {{ $labels.cluster }} is stale
          description: Its pools and mirrors stand still. `sandfleet status` shows the cause.
      - alert: SandfleetInventoryBehind
        expr: max by (cluster) (sandfleet_inventory_lag_seconds) > 120
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Searches of {{ $labels.cluster }} are {{ $value | humanizeDuration }} behind
          description: "`sandfleet clusters list` shows whether the cluster or the database is the cause."
