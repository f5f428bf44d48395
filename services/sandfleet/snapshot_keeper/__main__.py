from sandfleet.runtime.main import main
from sandfleet.snapshot_keeper.service import SERVICE

main(SERVICE)
