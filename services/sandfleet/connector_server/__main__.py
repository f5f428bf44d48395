from sandfleet.connector_server.service import SERVICE
from sandfleet.runtime.main import main

main(SERVICE)
