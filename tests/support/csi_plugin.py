"""A CSI node plugin on real gRPC: `python csi_plugin.py DIRECTORY DRIVER VOLUMES`.

It listens on DIRECTORY/DRIVER/csi.sock and publishes the folder VOLUMES/<volume id> as a link, since a mount
needs root and would not leave a container of the process node. So VOLUMES must be at the same path for the
agent. Relative paths start at $HOME. A volume whose context has `key` needs a publish secret `key` of that
value. Each call is appended to DIRECTORY/DRIVER/calls.jsonl. It imports nothing of this repository, and reads
requests by the field numbers of the CSI specification.
"""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

LIFETIME_SECONDS = 600


def every(message, number):
    return [
        field.data for field in UnknownFieldSet(Empty.FromString(message)) if field.field_number == number
    ]


def last(message, number, default=b""):
    return [default, *every(message, number)][-1]


def pairs(message, number):
    return {last(pair, 1).decode(): last(pair, 2).decode() for pair in every(message, number)}


def record(**call):
    with Path("calls.jsonl").open("a") as calls:
        print(json.dumps(call), file=calls)


def publish(volumes, request, context):
    volume, target = last(request, 1).decode(), Path(last(request, 4).decode())
    capability, secrets, attributes = last(request, 5), pairs(request, 7), pairs(request, 8)
    record(
        method="publish",
        volume=volume,
        read_only=bool(last(request, 6, 0)),
        fs_type=last(last(capability, 2), 1).decode(),
        mount_flags=[flag.decode() for flag in every(last(capability, 2), 2)],
        access_mode=last(last(capability, 3), 1, 0),
        secrets=secrets,
        context=attributes,
    )
    if "key" in attributes and secrets.get("key") != attributes["key"]:
        context.abort(grpc.StatusCode.PERMISSION_DENIED, f"wrong key {secrets.get('key')}")
    if not (volumes / volume).is_dir():
        context.abort(grpc.StatusCode.NOT_FOUND, f"no volume {volume}")
    if not target.is_symlink():
        target.symlink_to(volumes / volume)
    return b""


def unpublish(request, _):
    record(method="unpublish", volume=last(request, 1).decode())
    Path(last(request, 2).decode()).unlink(missing_ok=True)
    return b""


def main(directory, driver, volumes):
    stop_signals = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    home = Path.home()
    (home / directory / driver).mkdir(parents=True, exist_ok=True)
    os.chdir(home / directory / driver)
    methods = {
        "NodePublishVolume": lambda *call: publish(home / volumes, *call),
        "NodeUnpublishVolume": unpublish,
    }
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("csi.v1.Node", handlers)]
    )
    server.add_insecure_port("unix:csi.sock")
    server.start()
    signal.sigtimedwait(stop_signals, LIFETIME_SECONDS)
    server.stop(0).wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
