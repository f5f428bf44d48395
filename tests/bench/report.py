"""The wording that the benchmarks share."""


def verdict(met):
    return "met" if met else "MISSED"
