from sandfleet.runtime.main import main
from sandfleet.search.service import SERVICE

main(SERVICE)
