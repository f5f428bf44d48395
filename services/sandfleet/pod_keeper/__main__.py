from sandfleet.pod_keeper.service import SERVICE
from sandfleet.runtime.main import main

main(SERVICE)
