"""What a template's build asks of an agent, since an image may have neither tar nor useradd.

All routes take the access token, and can do nothing that a command could not do as root.

    POST /build/account   Answers with an `Account`. `name` is as in a Dockerfile's USER, or "" for the
                          default user. With `"add": true`, it makes the account if that is missing.
    POST /build/base      Lets every user write in /code and in the folders of /usr/local. 204.
    POST /build/copy      Takes a tar archive, gzipped or not, with a `Copy` as its query. 204 once it is
                          unpacked. After an error, a part of it may be.
"""

from typing import TypedDict

ACCOUNT_PATH = "/build/account"
BASE_PATH = "/build/base"
COPY_PATH = "/build/copy"

MAX_ENTRIES = 1_000_000
MAX_UNPACKED_BYTES = 10 * 2**30


class Account(TypedDict):
    name: str
    home: str
    environment: dict[str, str]  # What its commands start with: the image's variables, HOME and so on.
    isNew: bool  # This call has made it.
    hasBash: bool
    isLocal: bool  # The sandbox is the local stack's, which has no images and only one real account.


class Copy(TypedDict):
    source: str  # A path in the archive, which may end in a glob.
    destination: str  # Absolute. A file goes into it if it is a folder, or ends in a slash.
    owner: str  # user or user:group, as names or numbers.
    mode: str  # Octal, or "" for the archive's own.
