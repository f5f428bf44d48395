"""The entry point. It imports late, so that Ctrl-C during start-up is quiet too."""

import sys


def main() -> None:
    try:
        from sandfleet.cli.registry import MODULES, build_app

        # Importing every command takes a second, so only help and usage errors do that.
        named = [word for word in sys.argv[1:2] if word in MODULES]
        build_app(named or MODULES)(prog_name="sandfleet")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
