"""Prints the hosts that answer."""

from urllib.request import urlopen


def answers(host):
    try:
        return urlopen(f"https://{host}/", timeout=30).status == 200
    except OSError:
        return False


print(list(filter(answers, ("api.example.com", "eu.files.example.com", "other.example.org"))))
