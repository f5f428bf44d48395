from sandfleet.kubelet_api.service import SERVICE
from sandfleet.runtime.main import main

main(SERVICE)
