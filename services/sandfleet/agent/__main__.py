import sys

from sandfleet.agent.main import main

main(sys.argv[1:])
