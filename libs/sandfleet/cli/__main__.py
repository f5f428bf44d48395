"""The entry point. It imports late, so that Ctrl-C during start-up is quiet too."""

import sys


def main() -> None:
    try:
        from sandfleet.cli.main import app

        app(prog_name="sandfleet")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
