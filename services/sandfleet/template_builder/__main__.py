from sandfleet.runtime.main import main
from sandfleet.template_builder.service import SERVICE

main(SERVICE)
