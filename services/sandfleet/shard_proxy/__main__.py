from sandfleet.shard_proxy.service import SERVICE

SERVICE()
