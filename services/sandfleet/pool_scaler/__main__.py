from sandfleet.pool_scaler.service import SERVICE
from sandfleet.runtime.main import main

main(SERVICE)
