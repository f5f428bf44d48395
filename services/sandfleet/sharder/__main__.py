from sandfleet.runtime.main import main
from sandfleet.sharder.service import SERVICE

main(SERVICE)
