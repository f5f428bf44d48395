from sandfleet.claimer.service import SERVICE
from sandfleet.runtime.main import main

main(SERVICE)
