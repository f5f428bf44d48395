from sandfleet.console.service import SERVICE
from sandfleet.runtime.main import main

main(SERVICE)
