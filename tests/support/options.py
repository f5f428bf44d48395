"""Argument types for the benchmarks and the fault run."""

import argparse


def up_to(most, least=1):
    def number(text):
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return int(text)

    return number
