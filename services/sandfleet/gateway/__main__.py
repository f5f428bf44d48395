from sandfleet.gateway.service import SERVICE
from sandfleet.runtime.main import main

main(SERVICE)
