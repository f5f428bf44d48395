"""`sandfleet shards`, which shows shards and adds the shard-proxy to manifests."""
