# Splits each of our services whose replicas run with --sharding-config sandfleet and the ordinals 0 to 2.
apiVersion: ctrlmesh.kusionstack.io/v1alpha1
kind: ShardingConfig
metadata:
  name: sandfleet
  namespace: sandfleet-system
spec:
  root:
    auto: {shardingSize: 3, everyShardReplicas: 1}
