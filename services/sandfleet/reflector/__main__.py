from sandfleet.reflector.service import SERVICE
from sandfleet.runtime.main import main

main(SERVICE)
