from sandfleet.connector.program import PROGRAM

PROGRAM()
