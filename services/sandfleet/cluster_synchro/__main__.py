from sandfleet.cluster_synchro.service import SERVICE
from sandfleet.runtime.main import main

main(SERVICE)
