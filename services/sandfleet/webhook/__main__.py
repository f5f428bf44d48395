from sandfleet.runtime.main import main
from sandfleet.webhook.service import SERVICE

main(SERVICE)
