"""The part of the CSI specification's `csi.proto` that the agent sends."""

from typing import Any

from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

_SCALARS = {
    "string": FieldDescriptorProto.TYPE_STRING,
    "bool": FieldDescriptorProto.TYPE_BOOL,
    "enum": FieldDescriptorProto.TYPE_INT32,
}
# On the wire a map is a repeated pair.
_MESSAGES = {
    "Pair": {1: "string key", 2: "string value"},
    "MountVolume": {1: "string fs_type", 2: "repeated string mount_flags"},
    "AccessMode": {1: "enum mode"},
    "VolumeCapability": {2: "MountVolume mount", 3: "AccessMode access_mode"},
    "NodePublishVolumeRequest": {
        1: "string volume_id",
        4: "string target_path",
        5: "VolumeCapability volume_capability",
        6: "bool readonly",
        7: "repeated Pair secrets",
        8: "repeated Pair volume_context",
    },
    "NodeUnpublishVolumeRequest": {1: "string volume_id", 2: "string target_path"},
}
_MAPS = ("secrets", "volume_context")


def encode_request(method: str, values: dict[str, Any]) -> bytes:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(_file())
    message = message_factory.GetMessageClass(pool.FindMessageTypeByName(f"csi.v1.{method}Request"))()
    pairs = {
        name: [{"key": key, "value": value} for key, value in values[name].items()]
        for name in _MAPS
        if name in values
    }
    return json_format.ParseDict(values | pairs, message).SerializeToString()


def _file() -> FileDescriptorProto:
    file = FileDescriptorProto(name="csi.proto", package="csi.v1", syntax="proto3")
    for message_name, declarations in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in declarations.items():
            *repeated, kind, name = declaration.split()
            field = message.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            if kind in _SCALARS:
                field.type = _SCALARS[kind]
            else:
                field.type, field.type_name = field.TYPE_MESSAGE, f".csi.v1.{kind}"
    return file
