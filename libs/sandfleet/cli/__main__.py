from sandfleet.cli.main import main

main()
