from sandfleet.pool_autoscaler.service import SERVICE
from sandfleet.runtime.main import main

main(SERVICE)
