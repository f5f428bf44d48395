from sandfleet.runtime.main import main
from sandfleet.watcher.service import SERVICE

main(SERVICE)
