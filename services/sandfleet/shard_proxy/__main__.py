from sandfleet.runtime.main import main
from sandfleet.shard_proxy.service import SERVICE

main(SERVICE)
