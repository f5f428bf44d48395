from sandfleet.route_keeper.service import SERVICE
from sandfleet.runtime.main import main

main(SERVICE)
